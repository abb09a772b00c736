// `quire serve`.

#pragma once

#include <memory>

#include "cli/command.h"

namespace quire {

std::unique_ptr<Command> MakeServeCommand();

}  // namespace quire
