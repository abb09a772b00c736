#include "python/native/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace quire::python {
namespace {

struct TypeFacts {
  Type type;
  std::string_view name;
  int64_t bytes;
};

// In the order of Type.
constexpr std::array<TypeFacts, 10> kTypes = {{
    {Type::kOther, "unknown to Quire", 1},
    {Type::kFloat16, "float16", 2},
    {Type::kBFloat16, "bfloat16", 2},
    {Type::kFloat32, "float32", 4},
    {Type::kFloat8, "float8_e4m3fn", 1},
    {Type::kUint8, "uint8", 1},
    {Type::kInt32, "int32", 4},
    {Type::kInt64, "int64", 8},
    {Type::kUint64, "uint64", 8},
    {Type::kFloat64, "float64", 8},
}};
static_assert(std::ranges::is_sorted(kTypes, {}, &TypeFacts::type) &&
              static_cast<size_t>(kTypes.back().type) + 1 == kTypes.size());

// Enough for nearly every call, which then allocates only once for each vector.
constexpr size_t kUsualCount = 8;

}  // namespace

Type TypeNamed(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &TypeFacts::name);
  return found != kTypes.end() ? found->type : Type::kOther;
}

int64_t SizeOf(Type type) { return kTypes.at(static_cast<size_t>(type)).bytes; }

std::ostream& operator<<(std::ostream& stream, Type type) {
  return stream << kTypes.at(static_cast<size_t>(type)).name;
}

std::ostream& operator<<(std::ostream& stream, Place place) {
  return place.is_cuda() ? stream << "cuda:" << place.index : stream << "cpu";
}

std::ostream& operator<<(std::ostream& stream, ShapeOf shape) {
  stream << shape.tensor->name << " has shape (";
  for (int axis = 0; axis < shape.tensor->rank; ++axis) {
    stream << (axis > 0 ? ", " : "") << shape.tensor->shape.at(axis);
  }
  return stream << ")";
}

void Tensor::SetLayout(int axes, const int64_t* sizes, const int64_t* steps) {
  if (axes > kMaxRank) Refuse(name, " has ", axes, " axes, and no argument has over ", kMaxRank);
  rank = axes;
  const bool empty = std::find(sizes, sizes + axes, 0) != sizes + axes;
  int64_t regular = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    shape.at(axis) = sizes[axis];
    strides.at(axis) = steps == nullptr || empty || sizes[axis] == 1 ? regular : steps[axis];
    regular = strides.at(axis) * std::max<int64_t>(sizes[axis], 1);
  }
  // Frameworks give an empty array a null pointer, which to quire.h means that there is no array.
  alignas(256) static char never_read = 0;
  if (empty) data = &never_read;
}

void Tensor::InsertAxis(int axis) {
  for (int moved = rank++; moved > axis; --moved) {
    shape.at(moved) = shape.at(moved - 1);
    strides.at(moved) = strides.at(moved - 1);
  }
  shape.at(axis) = 1;
  strides.at(axis) = strides.at(axis + 1) * shape.at(axis + 1);
}

void RequireType(const Tensor& tensor, std::initializer_list<Type> allowed) {
  if (std::ranges::find(allowed, tensor.type) != allowed.end()) return;
  std::ostringstream names;
  for (const Type& type : allowed) names << (&type == allowed.begin() ? "" : " or ") << type;
  Refuse(tensor.name, "'s dtype is ", tensor.type, ", but must be ", names.str());
}

void RequireWritable(const Tensor& tensor) {
  if (!tensor.writable) Refuse(tensor.name, " is read-only, but the call writes to it");
  // Each axis must step over all that the axes of shorter stride cover.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t stride = std::abs(tensor.strides.at(axis));
    int64_t covered = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      const int64_t step = std::abs(tensor.strides.at(other));
      if (other != axis && step <= stride) covered += (tensor.shape.at(other) - 1) * step;
    }
    if (tensor.shape.at(axis) > 1 && stride <= covered) {
      Refuse(tensor.name, " has stride ", tensor.strides.at(axis), " on axis ", axis,
             ", but the call writes to it; pass an array whose elements do not overlap");
    }
  }
}

void RequireContiguousLastAxis(const Tensor& tensor) {
  if (tensor.rank > 0 && tensor.strides.at(tensor.rank - 1) != 1) {
    Refuse(tensor.name, " has stride ", tensor.strides.at(tensor.rank - 1),
           " on its last axis, which must be 1; pass a contiguous copy");
  }
}

int32_t Narrow(const Tensor& tensor, int64_t size) {
  if (size > kMaxInt32) Refuse(ShapeOf{&tensor}, ", which exceeds the limit of ", kMaxInt32);
  return static_cast<int32_t>(size);
}

void RequireRank(const Tensor& tensor, int lowest, int highest, std::string_view layout) {
  if (tensor.rank < lowest || tensor.rank > highest) {
    Refuse(ShapeOf{&tensor}, ", but must be ", layout);
  }
}

void RefuseUnknown(std::string_view name) {
  Refuse(name,
         " is given, but this call of Quire's extension does not read it; if the package and "
         "its extension are of different releases, install Quire again");
}

void RefuseIfGiven(const Arguments& arguments, std::initializer_list<std::string_view> names,
                   std::string_view reason) {
  for (const std::string_view name : names) {
    if (arguments.Find(name) != nullptr) Refuse(name, " is given, but ", reason);
  }
}

quire_indices ToIndices(const Tensor& tensor) {
  RequireType(tensor, {Type::kInt32, Type::kInt64});
  RequireContiguousLastAxis(tensor);
  return {.data = tensor.data, .is_int64 = tensor.type == Type::kInt64 ? 1 : 0};
}

int32_t Length(const Tensor& tensor) {
  RequireRank(tensor, 1, 1, "one-dimensional");
  return Narrow(tensor, tensor.shape[0]);
}

Arguments::Arguments() {
  tensors_.reserve(kUsualCount);
  numbers_.reserve(kUsualCount);
}

void Arguments::Add(const Tensor& tensor) {
  if (!tensors_.empty() && tensor.place != place()) {
    Refuse(tensor.name, " is on ", tensor.place, ", but ", tensors_.front().name, " is on ",
           place(), "; move them to one device");
  }
  tensors_.push_back(tensor);
}

const Tensor& Arguments::Get(std::string_view name) const {
  const Tensor* tensor = Find(name);
  if (tensor == nullptr) Refuse(name, " is None, but this call needs it");
  return *tensor;
}

std::optional<double> Arguments::Number(std::string_view name) const {
  for (const NamedNumber& number : numbers_) {
    if (number.name != name) continue;
    number.was_read = true;
    return number.value;
  }
  return std::nullopt;
}

int32_t Arguments::Integer(std::string_view name, int32_t fallback) const {
  const double number = Number(name).value_or(fallback);
  if (number != std::trunc(number) || std::abs(number) > kMaxInt32) {
    Refuse(name, " is ", number, ", but must be an integer of at most 32 bits");
  }
  return static_cast<int32_t>(number);
}

void Arguments::RefuseUnread() const {
  for (const Tensor& tensor : tensors_) {
    if (!tensor.was_read) RefuseUnknown(tensor.name);
  }
  for (const NamedNumber& number : numbers_) {
    if (!number.was_read) RefuseUnknown(number.name);
  }
}

Place Arguments::place() const {
  if (tensors_.empty()) Refuse("every array of the call is None");
  return tensors_.front().place;
}

void Arguments::RequirePlace(Place expected, std::string_view owner) const {
  if (!tensors_.empty() && place() != expected) {
    Refuse(tensors_.front().name, " is on ", place(), ", but ", owner, " is on ", expected);
  }
}

}  // namespace quire::python
