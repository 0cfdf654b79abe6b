// Binding of the scale update.
#include "tensors.h"

namespace fp8 {
namespace {

HistoryTable history_table(const Call& call, const Tensor& slots, const Tensor& history, double target) {
  Slot* table = slots_of(call, slots);
  STD_TORCH_CHECK(history.dim() == 3 && history.size(0) == slots.size(0) && history.size(1) == slots.size(1) &&
                      history.size(2) > 0 && history.scalar_type() == ScalarType::Float,
                  "fp8autocast: a history is float32 [", slots.size(0), ", ", slots.size(1), ", length]");
  return {table, call.write<float>(history), static_cast<int>(slots.size(1)), static_cast<int>(history.size(2)),
          static_cast<float>(target)};
}

void update(Tensor forward_slots, Tensor forward_history, Tensor backward_slots, Tensor backward_history,
            OptionalTensor rows, double forward_target, double backward_target, bool most_recent, bool calibrating) {
  Call call(forward_slots);
  STD_TORCH_CHECK(forward_slots.size(0) == backward_slots.size(0),
                  "fp8autocast: both tables must hold the same layers");
  update_scales(
      {history_table(call, forward_slots, forward_history, forward_target),
       history_table(call, backward_slots, backward_history, backward_target), rows ? rows_of(call, *rows) : nullptr,
       static_cast<int>(rows ? rows->numel() : forward_slots.size(0)), most_recent, calibrating},
      call.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8autocast, CUDA, m) { m.impl("update", TORCH_BOX(&update)); }

}  // namespace fp8
