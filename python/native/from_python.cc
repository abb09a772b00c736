#include "python/native/from_python.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "nanobind/ndarray.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"

namespace quire::python {
namespace {

namespace nb = nanobind;

// The table of C functions by which DLPack 1.3 lets a framework describe its arrays in tens of
// nanoseconds, where __dlpack__ takes microseconds.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_table;
  std::array<const void*, 3> owning_conversions;
  int (*describe)(void* array, nb::dlpack::dltensor* view);  // Optional.
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
};

std::string_view ReadString(nb::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (data == nullptr) throw nb::python_error();
  return {data, static_cast<size_t>(size)};
}

// Null if the type has no usable table.
const ExchangeTable* ExchangeTableOf(nb::handle type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  return table->major_version == 1 && table->describe != nullptr ? table : nullptr;
}

// A process has only a few types of array, so a list beats a hash table. The GIL guards it.
const ExchangeTable* FindExchangeTable(nb::handle array) {
  static auto& tables = *new std::vector<std::pair<nb::object, const ExchangeTable*>>;
  const nb::handle type = array.type();
  for (const auto& [known, table] : tables) {
    if (known.is(type)) return table;
  }
  const ExchangeTable* table = ExchangeTableOf(type);
  tables.emplace_back(nb::borrow(type), table);
  return table;
}

Type TypeOf(nb::dlpack::dtype type) {
  constexpr uint8_t kFloat8E4M3Code = 10;
  if (type == nb::dlpack::dtype{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1}) {
    return Type::kBFloat16;
  }
  if (type == nb::dlpack::dtype{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1}) {
    return Type::kFloat16;
  }
  if (type == nb::dlpack::dtype{kFloat8E4M3Code, 8, 1}) return Type::kFloat8;
  if (type == nb::dtype<float>()) return Type::kFloat32;
  if (type == nb::dtype<int32_t>()) return Type::kInt32;
  if (type == nb::dtype<int64_t>()) return Type::kInt64;
  if (type == nb::dtype<uint8_t>()) return Type::kUint8;
  if (type == nb::dtype<uint64_t>()) return Type::kUint64;
  return type == nb::dtype<double>() ? Type::kFloat64 : Type::kOther;
}

// Each of these readers returns false, with a Python error set or not, to leave an array to the
// next.
bool ReadByExchange(nb::handle array, Tensor& tensor) {
  const ExchangeTable* table = FindExchangeTable(array);
  nb::dlpack::dltensor view;
  if (table == nullptr || table->describe(array.ptr(), &view) != 0) return false;
  const bool is_cuda = view.device.device_type == nb::device::cuda::value;
  if (view.data == nullptr || (!is_cuda && view.device.device_type != nb::device::cpu::value)) {
    return false;
  }
  tensor.data = static_cast<char*>(view.data) + view.byte_offset;
  tensor.type = TypeOf(view.dtype);
  if (is_cuda) tensor.place.index = view.device.device_id;
  tensor.SetLayout(view.ndim, view.shape, view.strides);
  return true;
}

Type TypeOf(const Py_buffer& buffer) {
  const std::string_view format = buffer.format;
  if (format == "f") return Type::kFloat32;
  if (format == "e") return Type::kFloat16;
  if (format == "i") return Type::kInt32;
  if (format == "l" || format == "q") return buffer.itemsize == 8 ? Type::kInt64 : Type::kOther;
  return format == "B" ? Type::kUint8 : Type::kOther;
}

bool ReadAsBuffer(nb::handle array, Tensor& tensor) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) return false;
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&buffer, PyBuffer_Release);
  tensor.type = TypeOf(buffer);
  if (tensor.type == Type::kOther || buffer.ndim > Tensor::kMaxRank) return false;
  std::array<int64_t, Tensor::kMaxRank> strides = {};
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    if (buffer.strides[axis] % buffer.itemsize != 0) return false;
    strides.at(axis) = buffer.strides[axis] / buffer.itemsize;
  }
  tensor.data = buffer.buf;
  tensor.writable = buffer.readonly == 0;
  tensor.SetLayout(buffer.ndim, buffer.shape, strides.data());
  return true;
}

nb::object SlowPath(const char* function) {
  return nb::module_::import_("quire._arrays").attr(function);
}

void* ToPointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Takes what the other readers cannot, and explains what is no array at all.
void ReadInPython(nb::handle array, Tensor& tensor) {
  using Sizes = std::vector<int64_t>;
  const auto [address, shape, strides, type, device, writable] =
      nb::cast<std::tuple<uintptr_t, Sizes, Sizes, std::string, int, bool>>(
          SlowPath("describe")(std::string(tensor.name), array));
  tensor.data = ToPointer(address);
  tensor.type = TypeNamed(type);
  tensor.place.index = device;
  tensor.writable = writable;
  tensor.SetLayout(static_cast<int>(shape.size()), shape.data(), strides.data());
}

[[noreturn]] void RefuseType(std::string_view name, nb::handle value, const char* expected) {
  PyErr_Clear();
  const std::string message =
      std::string(name) + " is " + nb::repr(value).c_str() + ", but must be " + expected;
  throw nb::type_error(message.c_str());
}

int32_t ReadInteger(std::string_view name, nb::handle value) {
  int32_t integer = 0;
  if (!nb::try_cast(value, integer)) RefuseType(name, value, "an integer of at most 32 bits");
  return integer;
}

// The fields of one of the package's dataclasses, every one of which must be read.
class Record {
 public:
  explicit Record(nb::handle record) : record_(record) {}

  nb::object Get(const char* name) {
    read_.emplace_back(name);
    return record_.attr(name);
  }

  int32_t Integer(const char* name) { return ReadInteger(name, Get(name)); }
  int32_t Flag(const char* name) { return nb::bool_(Get(name)) ? 1 : 0; }

  quire_dtype Dtype(const char* name) {
    const nb::object value = Get(name);
    const Type type = TypeNamed(ReadString(value));
    if (type == Type::kOther || type > Type::kFloat8) {
      Refuse(name, " is ", ReadString(value), "; use float16, bfloat16, float32 or float8_e4m3fn");
    }
    return static_cast<quire_dtype>(type);
  }

  void RefuseUnread() const {
    const nb::object fields = record_.attr("__dataclass_fields__");
    for (const nb::handle field : fields) {
      const std::string_view name = ReadString(field);
      if (std::ranges::count(read_, name) == 0) RefuseUnknown(name);
    }
  }

 private:
  nb::handle record_;
  std::vector<std::string_view> read_;
};

quire_table_form ReadTableForm(nb::handle value) {
  const std::string_view name = ReadString(value);
  if (name == "table") return QUIRE_TABLE;
  if (name == "csr") return QUIRE_CSR;
  if (name == "ragged") return QUIRE_RAGGED;
  Refuse("table_form is '", name, "'; use 'table', 'csr' or 'ragged'");
}

quire_kv_format ReadKvFormat(nb::handle value) {
  if (value.is_none()) return QUIRE_PLAIN;
  return nb::cast<quire_kv_format>(
      nb::module_::import_("quire._sparse").attr("format_code")(value));
}

// Calls `visit(name, value)` for each value that is not None.
void ForEachGiven(const nb::dict& entries, const auto& visit) {
  for (const auto [name, value] : entries) {
    if (!value.is_none()) visit(ReadString(name), value);
  }
}

void ForEachGiven(const Columns& entries, const auto& visit) {
  const size_t count = entries.values.size();
  if (entries.names.size() != count) {
    Refuse("the call has ", count, " values, but not that many names");
  }
  const nb::handle none = nb::none();
  for (Py_ssize_t i = 0; std::cmp_less(i, count); ++i) {
    const nb::handle value = PyTuple_GetItem(entries.values.ptr(), i);
    if (!value.is(none)) visit(ReadString(PyTuple_GetItem(entries.names.ptr(), i)), value);
  }
}

// Fills `arguments`, and returns one of the arrays, or None.
nb::handle ReadCall(const auto& arrays, const auto& numbers, Arguments& arguments) {
  nb::handle any_array = Py_None;
  ForEachGiven(arrays, [&](std::string_view name, nb::handle array) {
    arguments.Add(ReadTensor(name, array));
    any_array = array;
  });
  ForEachGiven(numbers, [&](std::string_view name, nb::handle number) {
    const double value = PyFloat_AsDouble(number.ptr());
    if (value == -1 && PyErr_Occurred() != nullptr) RefuseType(name, number, "a number");
    arguments.Add(name, value);
  });
  return any_array;
}

}  // namespace

Tensor ReadTensor(std::string_view name, nb::handle array) {
  Tensor tensor = {.name = name};
  if (ReadByExchange(array, tensor)) return tensor;
  PyErr_Clear();
  if (ReadAsBuffer(array, tensor)) return tensor;
  PyErr_Clear();
  ReadInPython(array, tensor);
  return tensor;
}

void* ReadStream(nb::handle stream, nb::handle array, Place place) {
  if (!place.is_cuda()) return nullptr;
  if (!stream.is_none()) {
    uintptr_t address = 0;
    if (!nb::try_cast(stream, address)) RefuseType("stream", stream, "a cudaStream_t as an int");
    return ToPointer(address);
  }
  if (const ExchangeTable* table = FindExchangeTable(array)) {
    void* current = nullptr;
    if (table->current_stream(nb::device::cuda::value, place.index, &current) != 0) {
      throw nb::python_error();
    }
    return current;
  }
  return ToPointer(nb::cast<uintptr_t>(SlowPath("current_stream")(place.index)));
}

PythonCall::PythonCall(const nb::dict& arrays, const nb::dict& numbers, nb::handle given_stream) {
  const nb::handle array = ReadCall(arrays, numbers, arguments);
  stream = ReadStream(given_stream, array, arguments.place());
}

PythonCall::PythonCall(const Columns& arrays, const Columns& numbers, nb::handle given_stream,
                       Place place) {
  const nb::handle array = ReadCall(arrays, numbers, arguments);
  stream = ReadStream(given_stream, array, place);
}

BackendChoice ReadBackend(nb::handle backend) {
  nb::tuple fields;
  if (!nb::try_cast(backend, fields) || fields.size() != 3) {
    RefuseType("backend", backend, "a quire.Backend");
  }
  return {.name = std::string(ReadString(fields[0])),
          .threads = ReadInteger("threads", fields[1]),
          .kv_splits = ReadInteger("kv_splits", fields[2])};
}

quire_config ReadConfig(nb::handle config) {
  Record fields(config);
  const nb::object window = fields.Get("window");
  const quire_config result = {.struct_size = sizeof(quire_config),
                               .query_heads = fields.Integer("query_heads"),
                               .kv_heads = fields.Integer("kv_heads"),
                               .key_dim = fields.Integer("key_dim"),
                               .value_dim = fields.Integer("value_dim"),
                               .latent = fields.Flag("latent"),
                               .query_type = fields.Dtype("dtype"),
                               .kv_type = fields.Dtype("kv_dtype"),
                               .table_form = ReadTableForm(fields.Get("table_form")),
                               .page_size = fields.Integer("page_size"),
                               .causal = fields.Flag("causal"),
                               .has_window = 1,
                               .window_left = ReadInteger("window[0]", window[0]),
                               .window_right = ReadInteger("window[1]", window[1]),
                               .batch_invariant = fields.Flag("batch_invariant"),
                               .kv_format = ReadKvFormat(fields.Get("kv_format")),
                               .max_entries = fields.Integer("max_entries"),
                               .span = fields.Integer("span"),
                               .selects_slots = fields.Flag("slots"),
                               .max_extra_entries = fields.Integer("max_extra_entries")};
  fields.RefuseUnread();
  // quire.h would take 0 for its default, and the caches would be checked against the wrong size.
  if (result.page_size < 1) Refuse("page_size is ", result.page_size, ", but must be at least 1");
  if (result.span < 1) Refuse("span is ", result.span, ", but must be at least 1");
  return result;
}

quire_limits ReadLimits(nb::handle limits) {
  Record fields(limits);
  const quire_limits result = {.struct_size = sizeof(quire_limits),
                               .max_sequences = fields.Integer("max_sequences"),
                               .max_tokens = fields.Integer("max_tokens"),
                               .max_query_len = fields.Integer("max_query_len"),
                               .max_kv_len = fields.Integer("max_kv_len")};
  fields.RefuseUnread();
  return result;
}

}  // namespace quire::python
