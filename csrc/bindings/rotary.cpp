// Bindings of the rotary kernel. fp8autocast/kernels/rotary.py holds their schemas and says what they return.
#include <array>

#include "ops.h"

namespace fp8 {
namespace {

using Order = std::array<int, 3>;  // the leading dimensions, as they lie in the result's memory

// Broadcast against `like`, and copied unless each head is contiguous and 16-byte aligned.
Strided strided(Call& call, const Tensor& tensor, const Tensor& like, const Order& order) {
  call.require_here(tensor);
  STD_TORCH_CHECK(tensor.dim() == 4 && like.dim() == 4, "fp8autocast: heads and their tables have four dimensions");
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  bool usable = strides[3] == 1 && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0;
  for (int dim : order) usable &= sizes[dim] == 1 || strides[dim] % 8 == 0;
  const int64_t dense[3] = {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3]};
  Strided result{usable ? tensor.data_ptr() : call.read(tensor), element_of(tensor.scalar_type())};
  for (int i = 0; i < 3; ++i) {
    const int dim = order[i];
    STD_TORCH_CHECK(sizes[dim] == 1 || sizes[dim] == like.sizes()[dim], "fp8autocast: a table does not fit the heads");
    result.strides[i] = sizes[dim] == 1 ? 0 : usable ? strides[dim] : dense[dim];
  }
  return result;
}

// `given` are queries and keys, or backward their gradients, and then `normed` are the inputs of the norms.
template <bool kBackward>
std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> rotary_op(Tensors given, Tensor cos, Tensor sin,
                                                                     int64_t rotary_dim, bool swapped, ScalarType dtype,
                                                                     Tensors normed, Tensors weights,
                                                                     std::vector<double> eps, bool one_plus,
                                                                     bool want_weights) {
  Call call(given.at(0));
  const int64_t head = width(given[0]);
  STD_TORCH_CHECK(head % 16 == 0 && head <= kMaxHeadWidth && rotary_dim % 16 == 0 && rotary_dim <= head &&
                      (width(cos) == rotary_dim || 2 * width(cos) == rotary_dim) && width(sin) == width(cos),
                  "fp8autocast: cannot turn ", rotary_dim, " of ", head, " columns by tables of ", width(cos));
  const Order order = swapped ? Order{0, 2, 1} : Order{0, 1, 2};
  Rotary r{static_cast<int>(head), static_cast<int>(rotary_dim), width(cos) < rotary_dim};
  std::array<OptionalTensor, 2> out, dweights;
  for (int i = 0; i < 2; ++i) {
    Heads& h = r.heads[i];
    const Tensor& x = given.at(i);
    STD_TORCH_CHECK(width(x) == head && height(x) <= INT32_MAX, "fp8autocast: queries and keys have one width");
    (kBackward ? h.dy : h.x) = strided(call, x, x, order);
    h.cos = strided(call, cos, x, order), h.sin = strided(call, sin, x, order);
    Shape strides(4, 1);
    for (int64_t k = 2, stride = head; k >= 0; --k)
      h.sizes[k] = x.size(order[k]), strides[order[k]] = stride, stride *= std::max<int64_t>(h.sizes[k], 1);
    h.out_element = element_of(dtype);
    h.out = pointer<void>(out[i].emplace(call.empty_strided(x.sizes(), strides, dtype_code(h.out_element))));
    h.blocks = rotary_blocks(height(x), r.width, want_weights);
    if (weights.empty()) continue;
    if (kBackward) h.x = strided(call, normed.at(i), x, order);
    STD_TORCH_CHECK(weights.at(i).numel() == head && element_of(weights[i].scalar_type()) == h.x.element &&
                        (!kBackward || width(normed[i]) == head),
                    "fp8autocast: a norm's weight must have the heads' type and width");
    h.weight = call.read(weights[i]), h.weight_offset = one_plus, h.eps = static_cast<float>(eps.at(i));
    if (want_weights) h.weight_partials = call.scratch<float>(h.blocks * head);
  }
  rotary(r, kBackward, call.stream);
  for (int i = 0; i < 2 && want_weights; ++i)
    sum_rows(r.heads[i].weight_partials, r.heads[i].blocks, head,
             pointer<void>(dweights[i].emplace(call.empty({head}, r.heads[i].x.element))), r.heads[i].x.element,
             call.stream);
  return {*out[0], *out[1], dweights[0], dweights[1]};
}

constexpr auto forward = rotary_op<false>, backward = rotary_op<true>;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) {
  m.impl("rotary", TORCH_BOX(+forward));
  m.impl("rotary_backward", TORCH_BOX(+backward));
}

}  // namespace fp8
