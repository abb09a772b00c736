#include <cmath>

#include "bench/harness/workload.h"
#include "tests/fuzz/fuzzer.h"
#include "util/text_file.h"

using quire::Require;

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto text = quire::DecodeText({reinterpret_cast<const char*>(data), size});
  if (!text.ok()) return 0;
  const auto workloads = quire::ParseWorkloads(*text);
  if (!workloads.ok()) return 0;
  for (const quire::Workload& workload : *workloads) {
    Require(quire::ValidateWorkload(workload).ok(), "a case that was read is valid");
    const double bytes = quire::BytesMoved(workload);
    Require(std::isfinite(bytes) && bytes >= 0, "its size can be counted");
  }
  return 0;
}
