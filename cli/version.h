// Which source this program was built from.

#pragma once

namespace quire {

extern const char kProgramVersion[];
// Abbreviated, with "-dirty" if tracked files had changed; "unknown" outside a git checkout.
extern const char kProgramCommit[];

}  // namespace quire
