// Keeps a call from writing over memory that it also reads or writes under another name.

#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>

#include "python/native/arguments.h"

namespace quire::python {

// Whether both are absent, or are views of the same elements in the same order.
bool AreSame(const Tensor* first, const Tensor* second);

using NamePair = std::pair<std::string_view, std::string_view>;

// Throws if an array named in `written` shares a byte with any other argument. Views that
// interleave, such as the two halves of a [pages, 2, ...] pool, share none. The two arrays of a
// pair in `may_be_same` may be one, but may not overlap in any other way.
void RefuseOverlap(const Arguments& arguments, std::initializer_list<std::string_view> written,
                   std::initializer_list<NamePair> may_be_same = {});

}  // namespace quire::python
