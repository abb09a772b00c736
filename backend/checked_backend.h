#pragma once

#include <memory>

#include "quire/backend.h"

namespace quire {

// Puts the checks of validation.h in front of `implementation`.
std::unique_ptr<AttentionBackend> WithValidation(std::unique_ptr<AttentionBackend> implementation);

}  // namespace quire
