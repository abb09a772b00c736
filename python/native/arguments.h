// A call's arguments under their Python names, whether they came from Python or from XLA.

#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <ostream>
#include <span>
#include <string_view>
#include <vector>

#include "python/native/error.h"
#include "quire.h"

namespace quire::python {

// The floating-point types have the values of quire_dtype.
enum class Type : uint8_t {
  kOther = 0,
  kFloat16 = QUIRE_FLOAT16,
  kBFloat16 = QUIRE_BFLOAT16,
  kFloat32 = QUIRE_FLOAT32,
  kFloat8 = QUIRE_FLOAT8_E4M3,
  kUint8,
  kInt32,
  kInt64,
  kUint64,
  kFloat64,
};

// Types go by the names that NumPy, torch and JAX agree on.
Type TypeNamed(std::string_view name);
int64_t SizeOf(Type type);  // In bytes, and 1 for kOther.
std::ostream& operator<<(std::ostream& stream, Type type);

// Where memory is: the index of a GPU, or the host.
struct Place {
  static constexpr int kHost = -1;
  int index = kHost;

  bool is_cuda() const { return index != kHost; }
  friend auto operator<=>(const Place&, const Place&) = default;
};

std::ostream& operator<<(std::ostream& stream, Place place);

// A view of an array. Strides count elements.
struct Tensor {
  static constexpr int kMaxRank = 4;

  std::string_view name;
  void* data = nullptr;
  Type type = Type::kOther;
  Place place;
  bool writable = true;
  mutable bool was_read = false;  // Kept by Arguments.
  int rank = 0;
  std::array<int64_t, kMaxRank> shape = {};
  std::array<int64_t, kMaxRank> strides = {};

  // Null `steps` means contiguous. An axis of one element may arrive with any stride, which would
  // break the kernels' alignment rules for nothing, so it is given a regular one.
  void SetLayout(int axes, const int64_t* sizes, const int64_t* steps);

  // Adds an axis of one element before `axis`. REQUIRES: axis < rank < kMaxRank.
  void InsertAxis(int axis);

  int64_t last_size() const { return rank > 0 ? shape.at(rank - 1) : 1; }
};

// Prints "q has shape (2, 8, 64)".
struct ShapeOf {
  const Tensor* tensor;
};
std::ostream& operator<<(std::ostream& stream, ShapeOf shape);

inline constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();

// `size`, one of the sizes of `tensor`, as quire.h counts.
int32_t Narrow(const Tensor& tensor, int64_t size);
// Of a tensor that must be one-dimensional.
int32_t Length(const Tensor& tensor);
quire_indices ToIndices(const Tensor& tensor);

void RequireRank(const Tensor& tensor, int lowest, int highest, std::string_view layout);
void RequireType(const Tensor& tensor, std::initializer_list<Type> allowed);
void RequireWritable(const Tensor& tensor);
void RequireContiguousLastAxis(const Tensor& tensor);

// The names must outlive this object.
class Arguments {
 public:
  Arguments();

  // Throws if the tensor is not where the earlier ones are.
  void Add(const Tensor& tensor);
  void Add(std::string_view name, double number) { numbers_.push_back({name, number}); }

  // Null if absent. Inline, so that comparing with a literal takes an instruction or two.
  [[gnu::always_inline]] const Tensor* Find(std::string_view name) const {
    for (const Tensor& tensor : tensors_) {
      if (tensor.name != name) continue;
      tensor.was_read = true;
      return &tensor;
    }
    return nullptr;
  }
  // Throws if absent.
  const Tensor& Get(std::string_view name) const;

  std::optional<double> Number(std::string_view name) const;
  int32_t Integer(std::string_view name, int32_t fallback = 0) const;

  // Throws if nothing has asked for one of the arguments, which the call would then ignore.
  void RefuseUnread() const;

  std::span<const Tensor> tensors() const { return tensors_; }

  // Of every tensor. Throws if there is none.
  Place place() const;
  // Throws unless the tensors are at `expected`, the place of `owner`.
  void RequirePlace(Place expected, std::string_view owner) const;

 private:
  struct NamedNumber {
    std::string_view name;
    double value;
    mutable bool was_read = false;
  };

  std::vector<Tensor> tensors_;
  std::vector<NamedNumber> numbers_;
};

// For a name that the package passes and the extension does not know.
[[noreturn]] void RefuseUnknown(std::string_view name);

// For arguments that the others leave no use for.
void RefuseIfGiven(const Arguments& arguments, std::initializer_list<std::string_view> names,
                   std::string_view reason);

}  // namespace quire::python
