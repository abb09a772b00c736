"""A gRPC channel to the service, whose failures become Python's own exceptions."""

import contextlib
import ipaddress
import re
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any, TypeAlias

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

# A message of attention.proto. Its class is made at run time, so no checker can know its fields.
Message: TypeAlias = Any

_SERVICE = "quire.v1.AttentionService"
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


def error_of(code: int, message: str) -> Exception:
    """The exception for a gRPC status."""
    return _ERRORS.get(code, RuntimeError)(message)


@contextlib.contextmanager
def _translated(target: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise error_of(error.code().value[0], f"{target}: {error.details()}") from None


def _is_this_host(target: str) -> bool:
    """Whether `target` means whichever host connects to it, and so another to a proxy."""
    authority = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/)?", "", target)
    try:
        host = urllib.parse.urlsplit(f"//{authority}").hostname or ""
        if host.rstrip(".").rpartition(".")[2] == "localhost":
            return True
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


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
        for name, pem in {"ca": ca, "certificate": certificate, "key": key}.items():
            if not isinstance(pem, bytes | None):
                raise TypeError(
                    f"{name} has type {type(pem).__name__}, but must be the bytes of a PEM file, "
                    "such as Path(file).read_bytes()"
                )
        if (certificate is None) != (key is None) or (ca is None and key is not None):
            raise ValueError("mutual TLS needs all of ca, certificate and key")
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not _is_this_host(target)))]
        if ca is None:
            self._channel = grpc.insecure_channel(target, options)
        else:
            credentials = grpc.ssl_channel_credentials(ca, key, certificate)
            self._channel = grpc.secure_channel(target, credentials, options)
        self.target = target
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
        return message_factory.GetMessageClass(self._methods[method].input_type)(**fields)

    def response(self, method: str, **fields: Any) -> Message:
        return message_factory.GetMessageClass(self._methods[method].output_type)(**fields)

    def size_of(self, request: Message) -> int:
        """Its bytes. One that is too large would end a session, and is refused."""
        size: int = request.ByteSize()
        if size > self._max_message_bytes:
            raise MemoryError(
                f"the request has {size} bytes, but the server's max_message_bytes is "
                f"{self._max_message_bytes}; send fewer tokens"
            )
        return size

    def call(self, method: str, **fields: Any) -> Message:
        stub, request = (
            self._stub(self._channel.unary_unary, method),
            self.request(method, **fields),
        )
        with _translated(self.target):
            # As a future, so that Ctrl-C cancels the call, and the server then abandons it.
            call = stub.future(request, self._timeout, self._announce(request))
            try:
                return call.result()
            finally:
                call.cancel()

    def stream(self, method: str, **fields: Any) -> Iterator[Message]:
        stub, request = (
            self._stub(self._channel.unary_stream, method),
            self.request(method, **fields),
        )
        call = stub(request, metadata=self._announce(request))
        try:
            with _translated(self.target):
                yield from call
        finally:
            call.cancel()

    def open_session(self, requests: Iterator[Message]) -> Any:
        """gRPC's own object for the call, which is an iterator of the responses."""
        return self._stub(self._channel.stream_stream, "Session")(requests, metadata=self._metadata)

    def _announce(self, request: Message) -> list[tuple[str, str]]:
        return [*self._metadata, ("quire-request-bytes", str(self.size_of(request)))]

    def _stub(self, kind: Any, method: str) -> Any:
        decode = self.response(method).FromString
        return kind(f"/{_SERVICE}/{method}", lambda sent: sent.SerializeToString(), decode)

    def _describe_service(self) -> Any:
        question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=_SERVICE)
        reflection = reflection_pb2_grpc.ServerReflectionStub(self._channel)
        with _translated(self.target):
            (answer,) = reflection.ServerReflectionInfo(iter([question]), timeout=self._timeout)
        if answer.HasField("error_response"):
            raise ConnectionError(f"{self.target} is not a Quire server: it has no {_SERVICE}")
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(answer.file_descriptor_response.file_descriptor_proto[0])
        return pool.FindServiceByName(_SERVICE)
