// Turns the arrays of a selection and of an indexer into the structs of quire.h, checking them.

#pragma once

#include "python/native/arguments.h"
#include "python/native/rows.h"
#include "quire.h"

namespace quire::python {

// Sets what the lists of a one-off attention say of its config.
void InferSelection(const Arguments& arguments, quire_config& config);

// Sets the fields that go with a selection, or refuses their arguments if the config has none.
void SetSelection(const Arguments& arguments, const quire_config& config, const Tokens& tokens,
                  quire_attend_args& args);

quire_top_keys_args ToTopKeysArgs(const Arguments& arguments, const quire_config& config,
                                  const quire_batch& batch);

}  // namespace quire::python
