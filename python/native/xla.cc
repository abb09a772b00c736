#include "python/native/xla.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "python/native/arguments.h"
#include "python/native/calls.h"
#include "xla/ffi/api/ffi.h"

namespace quire::python {
namespace {

namespace ffi = xla::ffi;

Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::F16:
      return Type::kFloat16;
    case ffi::BF16:
      return Type::kBFloat16;
    case ffi::F32:
      return Type::kFloat32;
    case ffi::F8E4M3FN:
      return Type::kFloat8;
    case ffi::U8:
      return Type::kUint8;
    case ffi::S32:
      return Type::kInt32;
    case ffi::S64:
      return Type::kInt64;
    case ffi::U64:
      return Type::kUint64;
    default:
      return Type::kOther;
  }
}

struct XlaCall {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  std::string_view function;
  // Of the operands, the results and the numbers, in that order and each ended by a comma.
  std::string_view names;
  ffi::Span<const double> numbers;
  std::string_view backend;
  int32_t threads;
  int32_t kv_splits;
};

Arguments ReadArguments(const XlaCall& call, Place place) {
  std::string_view rest = call.names;
  const auto next_name = [&rest] {
    const std::string_view name = rest.substr(0, rest.find(','));
    rest = rest.substr(name.size() + 1);
    return name;
  };
  Arguments arguments;
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    Tensor tensor = {.name = next_name(),
                     .data = buffer.untyped_data(),
                     .type = TypeOf(buffer.element_type()),
                     .place = place};
    const auto sizes = buffer.dimensions();
    tensor.SetLayout(static_cast<int>(sizes.size()), sizes.begin(), nullptr);
    // What XLA updates in place is both an operand and a result.
    const auto earlier = arguments.tensors();
    if (std::ranges::count(earlier, tensor.name, &Tensor::name) == 0) arguments.Add(tensor);
  };
  for (size_t i = 0; i < call.operands.size(); ++i) {
    add(call.operands.get<ffi::AnyBuffer>(i).value());
  }
  for (size_t i = 0; i < call.results.size(); ++i) {
    add(*call.results.get<ffi::AnyBuffer>(i).value());
  }
  for (const double number : call.numbers) arguments.Add(next_name(), number);
  return arguments;
}

// `allocate` returns a workspace that lasts until the enqueued work has run.
ffi::Error Run(const XlaCall& call, Place place, void* stream,
               const std::function<void*(size_t)>& allocate) {
  try {
    const Arguments arguments = ReadArguments(call, place);
    const BackendChoice choice = {std::string(call.backend), call.threads, call.kv_splits};
    if (call.function != "attention" && call.function != "top_keys") {
      RunUnplanned(call.function, choice, arguments, stream);
      return ffi::Error::Success();
    }
    const Attention attention(choice, arguments, stream);
    const auto bytes = static_cast<int64_t>(attention.workspace_bytes());
    Tensor workspace = {.name = "workspace",
                        .data = bytes > 0 ? allocate(bytes) : nullptr,
                        .type = Type::kUint8,
                        .place = place};
    workspace.SetLayout(1, &bytes, nullptr);
    Plan plan = attention.Prepare(workspace);
    attention.Run(plan);
    return ffi::Error::Success();
  } catch (const Error& error) {
    return {static_cast<ffi::ErrorCode>(error.status()), error.what()};  // Both number as gRPC.
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

// Binds the fields of XlaCall, in order.
auto BindCall(auto binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("function")
      .template Attr<std::string_view>("names")
      .template Attr<ffi::Span<const double>>("numbers")
      .template Attr<std::string_view>("backend")
      .template Attr<int32_t>("threads")
      .template Attr<int32_t>("kv_splits");
}

XLA_FFI_Error* HandleOnHost(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      BindCall(ffi::Ffi::Bind())
          .To([](auto... fields) {
            std::unique_ptr<std::byte[]> workspace;  // NOLINT(modernize-avoid-c-arrays)
            return Run(XlaCall{fields...}, Place{}, nullptr, [&workspace](size_t bytes) {
              workspace.reset(new std::byte[bytes]);
              return workspace.get();
            });
          })
          .release();
  return handler->Call(frame);
}

XLA_FFI_Error* HandleOnCuda(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      BindCall(ffi::Ffi::Bind()
                   .Ctx<ffi::PlatformStream<void*>>()
                   .Ctx<ffi::DeviceOrdinal>()
                   .Ctx<ffi::ScratchAllocator>())
          .To([](void* stream, int32_t device, ffi::ScratchAllocator scratch, auto... fields) {
            return Run(XlaCall{fields...}, Place{device}, stream, [&scratch](size_t bytes) {
              constexpr size_t kAlignment = 16;
              if (const auto memory = scratch.Allocate(bytes, kAlignment)) return *memory;
              throw Error(QUIRE_RESOURCE_EXHAUSTED,
                          "XLA has no " + std::to_string(bytes) + " bytes for the workspace");
            });
          })
          .release();
  return handler->Call(frame);
}

}  // namespace

void* XlaHandler(bool cuda) { return reinterpret_cast<void*>(cuda ? HandleOnCuda : HandleOnHost); }

}  // namespace quire::python
