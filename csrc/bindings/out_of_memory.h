// The stable ABI turns torch's exceptions into error codes, but batch-size finders catch torch.OutOfMemoryError.
// So a failed allocation is tried once more through torch's allocator itself, which throws that error with its usual
// text.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace fp8 {

// Laid out as c10::DataPtr and c10::Allocator.
struct Block {
  void* data;
  std::unique_ptr<void, void (*)(void*)> owner;
  int8_t device[2];
};

struct Allocator {
  virtual ~Allocator() = default;
  virtual Block allocate(size_t) = 0;
};

// The allocator is outside the stable ABI, so it is looked up only here. Without it the error is a RuntimeError.
inline void throw_if_out_of_memory(int8_t device_type, size_t bytes) {
  using Lookup = Allocator* (*)(const int8_t&);
  if (const auto lookup = reinterpret_cast<Lookup>(dlsym(RTLD_DEFAULT, "_ZN3c1012GetAllocatorERKNS_10DeviceTypeE")))
    lookup(device_type)->allocate(bytes);
}

}  // namespace fp8
