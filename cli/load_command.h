// `quire load`.

#pragma once

#include <memory>

#include "cli/command.h"

namespace quire {

std::unique_ptr<Command> MakeLoadCommand();

}  // namespace quire
