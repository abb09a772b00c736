// What a device answers for the calls that it does not implement.

#include "quire/device.h"

#include "util/errors.h"

namespace quire {

absl::StatusOr<std::string> Device::Export(const void* /*allocation*/) {
  return Unimplemented("%s cannot export memory; only a CUDA device can", info().name);
}

absl::StatusOr<Device::Mapping> Device::Import(std::string_view /*handle*/) {
  return Unimplemented("%s cannot import memory; only a CUDA device can", info().name);
}

absl::Status Device::ReadProbe(const void* /*data*/, size_t /*bytes*/, Stream /*stream*/) {
  return Unimplemented("%s has no read probe", info().name);
}

absl::StatusOr<double> Device::MatrixProbe(int /*rounds*/, Stream /*stream*/) {
  return Unimplemented("%s has no matrix probe", info().name);
}

}  // namespace quire
