// The data files of bench/, compiled in so that the program runs anywhere.

#pragma once

namespace quire::built_in {

extern const char kScoredWorkloads[];
extern const char kExtraWorkloads[];
extern const char kModelWorkloads[];
extern const char kStepWorkloads[];
extern const char kH100Peers[];
extern const char kH200Peers[];

}  // namespace quire::built_in
