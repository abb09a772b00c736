"""What quire.client needs of gRPC, and the passage of arrays through its messages."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

from quire._arrays import Array, dtype_name, framework_of

try:
    import grpc
    import numpy
    from google.protobuf import descriptor_pool, message_factory
    from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        f"quire.client needs {missing.name}; run: pip install 'quire-attention[client]'"
    ) from None

# A message of attention.proto. Its class is made at run time, so no checker can know its fields.
Message: TypeAlias = Any

_SERVICE = "quire.v1.AttentionService"
_SESSION_ACCEPTED = "quire-session"
_DTYPES = {1: "float16", 2: "bfloat16", 3: "float32"}  # By DataType.
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The server bounds its responses.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_ERRORS: dict[int, type[Exception]] = {
    grpc.StatusCode[name].value[0]: kind
    for name, kind in {
        "ALREADY_EXISTS": ValueError,
        "CANCELLED": ConnectionError,
        "DEADLINE_EXCEEDED": TimeoutError,
        "INVALID_ARGUMENT": ValueError,
        "NOT_FOUND": LookupError,
        "RESOURCE_EXHAUSTED": MemoryError,
        "UNAUTHENTICATED": PermissionError,
        "UNAVAILABLE": ConnectionError,
        "UNIMPLEMENTED": NotImplementedError,
    }.items()
}


@contextlib.contextmanager
def _translated(target: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        kind = _ERRORS.get(error.code().value[0], RuntimeError)
        raise kind(f"{target}: {error.details()}") from None


class Responses:
    """The server's side of a session."""

    def __init__(self, target: str, call: Any) -> None:
        self._target = target
        self._call = call

    def receive(self, request_id: int) -> Message:
        """The response to that request. Earlier ones are those of calls that were interrupted."""
        with _translated(self._target):
            for response in self._call:
                if response.id != request_id:
                    continue
                if response.code:
                    raise _ERRORS.get(response.code, RuntimeError)(response.message)
                return response
        raise ConnectionError(f"{self._target}: the session has ended")

    def drain(self) -> None:
        """Waits for the stream's end. One that broke has freed its sequences just the same."""
        with contextlib.suppress(grpc.RpcError):
            for _ in self._call:
                pass


class Connection:
    """A channel, and the message classes of the server at its other end.

    They come from the server's reflection service. Generated code would tie the package to one
    release of protobuf, and would clash with code that a user generates from the same file.
    """

    def __init__(
        self,
        target: str,
        token: str,
        ca: bytes | None,
        certificate: bytes | None,
        key: bytes | None,
        timeout: float,
    ) -> None:
        if (certificate is None) != (key is None) or (ca is None and key is not None):
            raise ValueError("mutual TLS needs all of ca, certificate and key")
        if ca is None:
            self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        else:
            credentials = grpc.ssl_channel_credentials(ca, key, certificate)
            self._channel = grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        self._target = target
        self._timeout = timeout
        self._metadata = [("authorization", f"Bearer {token.strip()}")] if token else []
        self._max_message_bytes = sys.maxsize
        try:
            self._methods = self._describe_service().methods_by_name
            self.info = self.call("GetInfo")
        except BaseException:
            self.close()
            raise
        self._max_message_bytes = self.info.limits.max_message_bytes

    def close(self) -> None:
        self._channel.close()

    def request(self, method: str, **fields: Any) -> Message:
        """A request for `method`. One that is too large would end a session, and is refused."""
        request = message_factory.GetMessageClass(self._methods[method].input_type)(**fields)
        if request.ByteSize() > self._max_message_bytes:
            raise MemoryError(
                f"the request has {request.ByteSize()} bytes, but the server's max_message_bytes "
                f"is {self._max_message_bytes}; send fewer tokens"
            )
        return request

    def call(self, method: str, **fields: Any) -> Message:
        stub = self._stub(self._channel.unary_unary, method)
        with _translated(self._target):
            return stub(self.request(method, **fields), self._timeout, self._metadata)

    def stream(self, method: str, **fields: Any) -> Iterator[Message]:
        stub = self._stub(self._channel.unary_stream, method)
        call = stub(self.request(method, **fields), metadata=self._metadata)
        try:
            with _translated(self._target):
                yield from call
        finally:
            call.cancel()

    def open_session(self, requests: Iterator[Message]) -> Responses:
        call = self._stub(self._channel.stream_stream, "Session")(requests, metadata=self._metadata)
        responses = Responses(self._target, call)
        if _SESSION_ACCEPTED not in dict(call.initial_metadata() or ()):
            responses.receive(0)  # Raises the reason.
        return responses

    def _stub(self, kind: Any, method: str) -> Any:
        response = message_factory.GetMessageClass(self._methods[method].output_type)
        return kind(
            f"/{_SERVICE}/{method}", lambda sent: sent.SerializeToString(), response.FromString
        )

    def _describe_service(self) -> Any:
        question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=_SERVICE)
        reflection = reflection_pb2_grpc.ServerReflectionStub(self._channel)
        with _translated(self._target):
            (answer,) = reflection.ServerReflectionInfo(iter([question]), timeout=self._timeout)
        if answer.HasField("error_response"):
            raise ConnectionError(f"{self._target} is not a Quire server: it has no {_SERVICE}")
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(answer.file_descriptor_response.file_descriptor_proto[0])
        return pool.FindServiceByName(_SERVICE)


def dtype_of(data_type: int) -> str:
    return _DTYPES[data_type]


def data_type_of(name: str, dtype: str) -> int:
    for number, known in _DTYPES.items():
        if dtype == known:
            return number
    raise TypeError(f"{name} has dtype {dtype}, but must be one of {', '.join(_DTYPES.values())}")


def shape_of(name: str, array: Array) -> tuple[int, ...]:
    framework_of(name, array)  # Refuses anything but an array.
    if array.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must be [tokens, heads, dim]")
    return tuple(array.shape)


def floats(values: Array | float | None) -> list[float]:
    """A number, a list or an array of any device as a flat list."""
    if values is None:
        return []
    listed = values.tolist() if hasattr(values, "tolist") else values
    return [float(value) for value in numpy.ravel(listed)]


def tensor_from(name: str, array: Array, shape: tuple[int, ...], dtype: str) -> dict[str, bytes]:
    """The fields of a Tensor message for the argument `name`, which must be as described."""
    if shape_of(name, array) != shape:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must be {shape}")
    if dtype_name(array.dtype) != dtype:
        raise TypeError(f"{name} has dtype {dtype_name(array.dtype)}, but must be {dtype}")
    if hasattr(array, "data_ptr"):  # NumPy has no bfloat16, so a tensor goes as bytes.
        array = array.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8)
    return {"data": numpy.asarray(array).tobytes()}


def array_from(data: bytes, shape: tuple[int, ...], like: Array, float32: bool = False) -> Array:
    """An array of the kind and on the device of `like`, in its dtype or in float32."""
    raw = numpy.frombuffer(bytearray(data), numpy.uint8)
    if hasattr(like, "data_ptr"):
        torch = sys.modules["torch"]
        result = like.new_empty(shape, dtype=torch.float32 if float32 else like.dtype)
        result.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
        return result
    result = raw.view(numpy.float32 if float32 else like.dtype).reshape(shape)
    if isinstance(like, numpy.ndarray):
        return result
    return sys.modules["jax"].device_put(result, like.sharding)
