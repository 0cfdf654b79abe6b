// Bindings of the casts. fp8autocast/kernels/cast.py and line_cast.py hold their schemas and say what they return.
#include "ops.h"
#include "source.h"

namespace fp8 {
namespace {

Target target_for(int64_t rows, int64_t cols, Encoding encoding) {
  Target target;
  target.row_stride = round_up(cols, 16), target.col_stride = round_up(rows, 16), target.cols = cols,
  target.encoding = encoding;
  return target;
}

uint4* partials_for(Call& call, const Source& s) {
  return call.workspace<uint4>(ceil_div(s.rows, kTile) * ceil_div(s.cols, kTile) + 1);
}

TensorCast settings(const Call& call, int64_t policy, double target, const OptionalTensor& table,
                    const OptionalTensor& rows, int64_t role) {
  STD_TORCH_CHECK(policy >= 0 && policy < static_cast<int64_t>(Policy::Fixed), "fp8autocast: unknown policy ", policy);
  return {static_cast<Policy>(policy), static_cast<float>(target),
          table ? slot_set(call, *table, rows.value(), role) : SlotSet{}};
}

CastResult run_tensor_cast(Call& call, const Tensors& inputs, int64_t producer, int64_t variant, CastOutputs wants,
                           int64_t encoding, TensorCast cast) {
  const Source s = describe(call, inputs, static_cast<Producer>(producer), variant);
  CastResult result;
  const Outputs out = allocate(call, s, wants, static_cast<Encoding>(encoding), result);
  if (wants.hidden_t) cast.hidden_stats = stats_of(call, inputs.back());
  if (cast.policy != Policy::Fixed) {
    cast.stats = pointer<Stats>(result.stats.emplace(call.empty({4}, Element::FP32)));
    cast.partials = partials_for(call, s);
  }
  tensor_cast(s, out, cast, call.stream);
  finish_sums(call, s, out, result);
  return result;
}

std::tuple<OptionalTensor, OptionalTensor, Tensor, OptionalTensor, OptionalTensor> cast_tensor(
    Tensors inputs, int64_t producer, int64_t variant, bool data, bool data_t, bool sums, bool hidden_t,
    int64_t encoding, int64_t policy, double target, OptionalTensor table, OptionalTensor rows, int64_t role,
    OptionalTensor amax_out) {
  Call call(inputs.at(0));
  TensorCast cast = settings(call, policy, target, table, rows, role);
  if (amax_out) {
    STD_TORCH_CHECK(table && amax_out->sizes().equals(table->sizes()), "fp8autocast: the two tables' shapes differ");
    cast.amax_out = slots_of(call, *amax_out);
  }
  const CastResult r = run_tensor_cast(call, inputs, producer, variant, {data, data_t, sums, hidden_t}, encoding, cast);
  return {r.data, r.data_t, *r.stats, r.sums, r.hidden_t};
}

Tensor cast_fixed(Tensors inputs, int64_t producer, int64_t variant, bool transposed, int64_t encoding, Tensor stats,
                  OptionalTensor) {
  Call call(inputs.at(0));
  TensorCast cast{Policy::Fixed};
  cast.stats = const_cast<Stats*>(stats_of(call, stats));
  const CastResult r = run_tensor_cast(call, inputs, producer, variant, {!transposed, transposed}, encoding, cast);
  return transposed ? *r.data_t : *r.data;
}

void fill_cache(Tensors weights, int64_t variant, int64_t policy, double target, OptionalTensor table,
                OptionalTensor rows, int64_t role, Tensor refresh, Tensor row, Tensor col, Tensor stats) {
  Call call(weights.at(0));
  const Source s = describe(call, weights, Producer::Rows, variant);
  Outputs out{target_for(s.rows, s.cols, encoding_of(row))};
  STD_TORCH_CHECK(
      row.numel() == s.rows * out.main.row_stride && col.numel() == s.cols * out.main.col_stride && stats.numel() == 4,
      "fp8autocast: the cache's buffers do not fit a weight of ", s.rows, " x ", s.cols);
  out.main.row = call.write<uint8_t>(row), out.main.col = call.write<uint8_t>(col);
  TensorCast cast = settings(call, policy, target, table, rows, role);
  cast.stats = call.write<Stats>(stats), cast.refresh = rows_of(call, refresh), cast.partials = partials_for(call, s);
  tensor_cast(s, out, cast, call.stream);
}

void record(Tensor table, Tensor rows, std::vector<int64_t> roles, Tensors stats) {
  Call call(table);
  STD_TORCH_CHECK(stats.size() <= kMaxParts, "fp8autocast: one call records at most ", kMaxParts, " casts");
  Reports reports{static_cast<int>(stats.size())};
  for (int i = 0; i < reports.count; ++i)
    reports.slots[i] = slot_set(call, table, rows, roles.at(i)), reports.stats[i] = stats_of(call, stats[i]);
  record_casts(reports, call.stream);
}

void record_rows_op(Tensor table, Tensor rows, int64_t role, Tensor inverses) {
  Call call(table);
  const int64_t count = inverses.numel();
  record_rows(numbers<float>(call, inverses, count), count, slot_set(call, table, rows, role), call.stream);
}

Tensor record_gradient(Tensor table, Tensor rows, int64_t role, Tensor stats) {
  record(table, rows, {role}, {stats});
  return Call(stats).copy_of(stats);
}

Tensor empty_scales(const Call& call, Granularity granularity, int64_t lines, int64_t length) {
  const int64_t line_tiles = ceil_div(lines, kTile), tiles = ceil_div(length, kTile);
  switch (granularity) {
    case Granularity::Row:
      return call.empty({lines}, Element::FP32);
    case Granularity::Block1x128:
      return call.empty({tiles, lines}, Element::FP32);
    case Granularity::Block128x128:
      return call.empty({line_tiles, round_up(tiles, 4)}, Element::FP32);
    case Granularity::Mx:
      return call.empty({line_tiles * tiles * 512}, aoti_torch_dtype_uint8());
    default:
      throw std::invalid_argument("fp8autocast: cast_lines takes a row or block granularity");
  }
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor,
           OptionalTensor>
cast_lines(Tensors inputs, int64_t producer, int64_t variant, bool data, bool data_t, bool sums, bool hidden_t,
           int64_t encoding, int64_t granularity, bool pow2, OptionalTensor) {
  const CastOutputs wants{data, data_t, sums, hidden_t};
  Call call(inputs.at(0));
  const Source s = describe(call, inputs, static_cast<Producer>(producer), variant);
  LineCast cast{static_cast<Granularity>(granularity), pow2};
  const bool by_row = cast.granularity == Granularity::Row, is_grad = s.producer == Producer::ActivationGrad;
  STD_TORCH_CHECK(by_row || !is_grad || !s.gated || s.cols % kTile == 0,
                  "fp8autocast: block scales on a gated gradient need a width that is a multiple of 128, got ", s.cols);
  CastResult r;
  Outputs out = allocate(call, s, wants, static_cast<Encoding>(encoding), r);
  OptionalTensor row_scale, col_scale, hidden_scale;
  const auto scales = [&](OptionalTensor& into, int64_t lines, int64_t length) {
    into = empty_scales(call, cast.granularity, lines, length);
    if (by_row && !length) torch::stable::fill_(*into, 1);
    return pointer<void>(*into);
  };
  if (r.data) out.main.row_scale = scales(row_scale, s.rows, out.main.cols);
  if (r.data_t) out.main.col_scale = scales(col_scale, out.main.cols, s.rows);
  if (r.hidden_t) out.hidden.col_scale = scales(hidden_scale, s.cols, s.rows);
  if (by_row && data && !data_t && !sums && !is_grad) {
    row_cast(s, out.main, pow2, call.stream);
  } else {
    cast.maxima = call.scratch<uint32_t>(line_cast_scratch(s, out, cast.granularity));
    line_cast(s, out, cast, call.stream);
  }
  finish_sums(call, s, out, r);
  return {r.data, row_scale, r.data_t, col_scale, r.sums, r.hidden_t, hidden_scale};
}

Tensor transpose(Tensors parts, int64_t cols, OptionalTensor) {
  Call call(parts.at(0));
  int64_t rows = 0;
  for (const Tensor& part : parts) {
    STD_TORCH_CHECK(
        part.dim() == 2 && part.size(1) >= cols && encoding_of(part) == encoding_of(parts[0]) && rows % 16 == 0,
        "fp8autocast: expected FP8 matrices of one type and ", cols,
        " columns, each beginning at a multiple of 16 rows");
    rows += part.size(0);
  }
  Target target = target_for(rows, cols, encoding_of(parts[0]));
  const Tensor result = call.empty({cols, target.col_stride}, element_of(target.encoding));
  target.col = pointer<uint8_t>(result);
  for (const Tensor& part : parts) {
    transpose_bytes(padded_rows<uint8_t>(call, part), part.size(0), round_up(part.size(1), 8), target, call.stream);
    if (target.col) target.col += part.size(0);
  }
  return result;
}

}  // namespace

Outputs allocate(Call& call, const Source& s, CastOutputs wants, Encoding encoding, CastResult& result) {
  const int64_t cols = is_activation_grad(s.producer) && s.gated ? 2 * s.cols : s.cols;
  Outputs out{target_for(s.rows, cols, encoding), target_for(s.rows, s.cols, Encoding::E4M3)};
  const auto bytes = [&](OptionalTensor& into, int64_t rows, int64_t stride, Encoding as) {
    return pointer<uint8_t>(into.emplace(call.empty({rows, stride}, element_of(as))));
  };
  if (wants.data) out.main.row = bytes(result.data, s.rows, out.main.row_stride, encoding);
  if (wants.data_t) out.main.col = bytes(result.data_t, cols, out.main.col_stride, encoding);
  if (wants.hidden_t) {
    STD_TORCH_CHECK(is_activation_grad(s.producer), "fp8autocast: only an activation's backward rebuilds its output");
    out.hidden.col = bytes(result.hidden_t, s.cols, out.hidden.col_stride, Encoding::E4M3);
  }
  if (wants.sums && s.producer == Producer::RoutedGrad) {
    result.sums = call.empty({s.rows}, Element::FP32);
  } else if (wants.sums) {
    result.sums = call.empty({cols}, Element::FP32);
    out.tile_sums = call.scratch<float>(ceil_div(s.rows, kTile) * cols);
  }
  return out;
}

void finish_sums(const Call& call, const Source& s, const Outputs& out, const CastResult& result) {
  if (!result.sums) return;
  const bool by_rows = s.producer == Producer::RoutedGrad;
  sum_rows(by_rows ? s.row_dots : out.tile_sums, ceil_div(by_rows ? s.cols : s.rows, kTile), result.sums->numel(),
           pointer<void>(*result.sums), element_of(result.sums->scalar_type()), call.stream);
}

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("cast_tensor", TORCH_BOX(&cast_tensor));
  m.impl("cast_fixed", TORCH_BOX(&cast_fixed));
  m.impl("cast_lines", TORCH_BOX(&cast_lines));
  m.impl("fill_cache", TORCH_BOX(&fill_cache));
  m.impl("record", TORCH_BOX(&record));
  m.impl("record_rows", TORCH_BOX(&record_rows_op));
  m.impl("record_gradient", TORCH_BOX(&record_gradient));
  m.impl("transpose", TORCH_BOX(&transpose));
}

}  // namespace fp8
