// The tests that every attention backend must pass, built-in or not. Link quire::conformance:
//
//   int main(int argc, char** argv) {
//     testing::InitGoogleTest(&argc, argv);
//     if (!quire::RegisterBackend("mine", CreateMyBackend).ok()) return 1;
//     quire::RegisterConformanceTests({.backend = "mine"});
//     return RUN_ALL_TESTS();
//   }
//
// docs/semantics.md has the meaning and the accuracy that they hold a backend to.

#pragma once

#include <cstdint>
#include <string>

#include "quire/registry.h"

namespace quire {

struct ConformanceTarget {
  std::string backend;     // A registered name.
  std::string suite = {};  // Names the GoogleTest suite. Without it, the backend does.
  BackendOptions options = {};
  // Cases of more multiply-adds are left out. The default suits plain loops on one core.
  int64_t max_work = 50'000'000;
  // A case is skipped if Supports refuses its config or it needs a feature that is not declared.
  // With this, it is also skipped if a later call returns Unimplemented; without, that is a
  // failure.
  bool may_refuse_options = true;
};

// Adds one GoogleTest test per case, or a single skipped one if the backend's device is absent.
// Those named *Smoke* are a tiny subset for slow tools. A fault that ruins the device is reported
// once and ends the process. Call this before RUN_ALL_TESTS.
void RegisterConformanceTests(const ConformanceTarget& target);

}  // namespace quire
