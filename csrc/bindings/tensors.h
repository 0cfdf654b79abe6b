// Between torch's stable ABI and the kernels: allocation, alignment, checks, device and stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

#include "../kernels/api.h"
#include "out_of_memory.h"

extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace fp8 {

using torch::headeronly::IntHeaderOnlyArrayRef;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

inline Element element_of(ScalarType type) {
  switch (type) {
    case ScalarType::BFloat16:
      return Element::BF16;
    case ScalarType::Half:
      return Element::FP16;
    case ScalarType::Float:
      return Element::FP32;
    case ScalarType::Float8_e4m3fn:
      return Element::E4M3;
    case ScalarType::Float8_e5m2:
      return Element::E5M2;
    default:
      throw std::invalid_argument("fp8autocast: the kernels take bfloat16, float16, float32 and FP8 tensors");
  }
}

inline int32_t dtype_code(Element element) {
  switch (element) {
    case Element::BF16:
      return aoti_torch_dtype_bfloat16();
    case Element::FP16:
      return aoti_torch_dtype_float16();
    case Element::FP32:
      return aoti_torch_dtype_float32();
    case Element::E4M3:
      return aoti_torch_dtype_float8_e4m3fn();
    default:
      return aoti_torch_dtype_float8_e5m2();
  }
}

inline Element element_of(Encoding encoding) { return encoding == Encoding::E4M3 ? Element::E4M3 : Element::E5M2; }

inline Encoding encoding_of(const Tensor& data) {
  const Element element = element_of(data.scalar_type());
  STD_TORCH_CHECK(element == Element::E4M3 || element == Element::E5M2, "fp8autocast: expected FP8 data");
  return element == Element::E4M3 ? Encoding::E4M3 : Encoding::E5M2;
}

template <class T>
T* pointer(const Tensor& tensor) {
  return tensor.numel() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

// A tensor is read as a matrix: its last dimension by all the others.
inline int64_t width(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.dim() > 0, "fp8autocast: expected a tensor of at least one dimension");
  return tensor.sizes().back();
}

inline int64_t height(const Tensor& tensor) {
  const IntHeaderOnlyArrayRef sizes = tensor.sizes();
  return sizes.empty() ? 1 : std::accumulate(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies<>());
}

using Shape = std::vector<int64_t>;

inline Shape with_width(const Tensor& tensor, int64_t last) {
  Shape shape = tensor.sizes().vec();
  shape.back() = last;
  return shape;
}

// One op's stay on a device. Temporaries live until it ends; the allocator's stream order covers the rest.
class Call {
 public:
  explicit Call(const Tensor& first) : device(first.get_device_index()), guard_(device) {
    STD_TORCH_CHECK(first.is_cuda(),
                    "fp8autocast: an op got tensors on both the CPU and a GPU; move them to one device");
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, reinterpret_cast<void**>(&stream)));
  }

  Tensor empty(IntHeaderOnlyArrayRef shape, int32_t dtype) const {
    Shape strides(shape.size());
    int64_t count = 1;
    for (size_t i = shape.size(); i--;) strides[i] = count, count *= std::max<int64_t>(shape.begin()[i], 1);
    return empty_strided(shape, strides, dtype);
  }

  // The strides leave no gaps.
  Tensor empty_strided(IntHeaderOnlyArrayRef shape, const Shape& strides, int32_t dtype) const {
    AtenTensorHandle handle;
    const auto allocate = [&] {
      return aoti_torch_empty_strided(shape.size(), shape.begin(), strides.data(), dtype, aoti_torch_device_type_cuda(),
                                      device, &handle);
    };
    if (allocate() != AOTI_TORCH_SUCCESS) {
      const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
      throw_if_out_of_memory(aoti_torch_device_type_cuda(), count * aoti_torch_dtype_element_size(dtype));
      TORCH_ERROR_CODE_CHECK(allocate());
    }
    return Tensor(handle);
  }
  Tensor empty(IntHeaderOnlyArrayRef shape, Element element) const { return empty(shape, dtype_code(element)); }

  template <class T>
  T* scratch(int64_t count) {
    if (!count) return nullptr;
    return pointer<T>(held_.emplace_back(empty({count * static_cast<int64_t>(sizeof(T))}, aoti_torch_dtype_uint8())));
  }

  // Scratch that the op's next kernel may overwrite.
  template <class T>
  T* workspace(int64_t count) {
    const auto bytes = static_cast<int64_t>(count * sizeof(T));
    if (bytes > workspace_bytes_)
      workspace_ = scratch<uint8_t>(workspace_bytes_ = bytes < kLeastWorkspace ? kLeastWorkspace : bytes);
    return reinterpret_cast<T*>(workspace_);
  }

  void require_here(const Tensor& tensor) const {
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device,
                    "fp8autocast: expected all tensors on cuda:", device,
                    "; move the model and its input to one device");
  }

  // The tensor's data, contiguous and 16-byte aligned, copied if need be.
  template <class T = void>
  const T* read(const Tensor& tensor) {
    require_here(tensor);
    const bool usable = tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0;
    return pointer<T>(usable ? tensor : held_.emplace_back(copy_of(tensor)));
  }

  Tensor copy_of(const Tensor& tensor) const {
    int32_t dtype;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
    Tensor copy = empty(tensor.sizes(), dtype);
    torch::stable::copy_(copy, tensor);
    return copy;
  }

  // The data of a tensor that the op changes in place.
  template <class T>
  T* write(const Tensor& tensor) const {
    require_here(tensor);
    STD_TORCH_CHECK(tensor.is_contiguous(), "fp8autocast: state must be contiguous");
    return pointer<T>(tensor);
  }

  const int32_t device;
  cudaStream_t stream;

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  Tensors held_;
  static constexpr int64_t kLeastWorkspace = 1 << 16;
  uint8_t* workspace_ = nullptr;
  int64_t workspace_bytes_ = 0;
};

// So many labels, places, weights or scales.
template <class T>
const T* numbers(Call& call, const Tensor& values, int64_t count) {
  constexpr bool kFloat = std::is_same_v<T, float>, kLong = sizeof(T) == 8;
  const ScalarType type = kFloat ? ScalarType::Float : kLong ? ScalarType::Long : ScalarType::Int;
  STD_TORCH_CHECK(values.numel() == count && values.scalar_type() == type, "fp8autocast: expected ", count,
                  " numbers in ",
                  kFloat  ? "float32"
                  : kLong ? "int64"
                          : "int32");
  return call.read<T>(values);
}

inline Slot* slots_of(const Call& call, const Tensor& table) {
  STD_TORCH_CHECK(table.dim() == 3 && table.size(2) * 4 == sizeof(Slot) && table.scalar_type() == ScalarType::Float,
                  "fp8autocast: a slot table is float32 [layers, slots, ", sizeof(Slot) / 4, "]");
  return call.write<Slot>(table);
}

inline const int32_t* rows_of(const Call& call, const Tensor& rows) {
  STD_TORCH_CHECK(rows.scalar_type() == ScalarType::Int, "fp8autocast: a table's row numbers are int32");
  return call.write<int32_t>(rows);
}

inline SlotSet slot_set(const Call& call, const Tensor& table, const Tensor& rows, int64_t role) {
  Slot* slots = slots_of(call, table);
  STD_TORCH_CHECK(role >= 0 && role < table.size(1), "fp8autocast: no slot ", role, " among ", table.size(1));
  return {slots, rows_of(call, rows), static_cast<int>(rows.numel()), static_cast<int>(table.size(1)),
          static_cast<int>(role)};
}

}  // namespace fp8
