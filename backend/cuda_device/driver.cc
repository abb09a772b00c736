#include "backend/cuda_device/driver.h"

#include <cuda.h>
#include <dlfcn.h>

namespace quire {

void* FindInDriver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver == nullptr ? nullptr : dlsym(driver, name);
}

bool HasPrimaryContext(int index) {
  static auto* const get_device = FindInDriver<decltype(cuDeviceGet)>("cuDeviceGet");
  static auto* const get_state =
      FindInDriver<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
  CUdevice device = 0;
  unsigned flags = 0;
  int active = 0;
  const bool answered = get_device != nullptr && get_state != nullptr &&
                        get_device(&device, index) == CUDA_SUCCESS &&
                        get_state(device, &flags, &active) == CUDA_SUCCESS;
  return !answered || active != 0;
}

std::optional<size_t> BytesToEndOfAllocation(const void* pointer) {
  static auto* const get_range =
      FindInDriver<decltype(cuMemGetAddressRange_v2)>("cuMemGetAddressRange_v2");
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  if (get_range == nullptr || get_range(&base, &bytes, address) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return base + bytes - address;
}

}  // namespace quire
