"""A client for `quire serve`, whose sessions work like quire.PagedKvCache.

    with Client("127.0.0.1:50051") as client, client.session() as session:
        sequence, cached = session.admit(prompt)
        with session.begin_step({sequence: prompt[cached:]}) as step:
            for layer in client.layers:
                out = step.attend(layer, q[layer], k[layer], v[layer])

It needs the package's extra `client`. Arrays are torch tensors, NumPy arrays or JAX arrays, and
a result has the kind and the device of `q`.

A refusal raises what the rest of the package would: ValueError, LookupError for a handle that has
ended, and MemoryError when there is no room now, in pages or under any other limit. The session
goes on after each. ConnectionError, TimeoutError and PermissionError come from the connection.
"""

from collections.abc import Iterator, Sequence

from quire._arrays import Array, dtype_name, int32_list, refuse_tracing
from quire._config import window_pair

try:
    from quire.client._connection import Connection, Message
    from quire.client._moves import Export
    from quire.client._pipeline import Pending
    from quire.client._session import Session, Step, shapes_of
    from quire.client._tensors import (
        data_type_of,
        inline,
        require,
        results_of,
        scores,
        shape_of,
        unpack_inline,
    )
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        f"quire.client needs {missing.name}; run: pip install 'quire-attention[client]'"
    ) from None

__all__ = ["Client", "Export", "Pending", "Session", "Step"]


class Client:
    """One connection. It is thread-safe, and as a context manager it closes itself.

    Args:
        target: HOST:PORT or unix:PATH.
        token: A bearer token, if the server wants one.
        ca: The authority that signed the server's certificate, in PEM. It turns on TLS.
        certificate: This client's certificate in PEM, for mutual TLS.
        key: Its private key.
        timeout: Seconds for connecting, `stats` and `attend`.

    Attributes:
        info: The server's GetInfoResponse, with its backend, model and limits.
        num_layers: The model's layers.
        layers: Those that attend, which is all of them unless some are Mamba or linear layers.
    """

    def __init__(
        self,
        target: str,
        *,
        token: str = "",
        ca: bytes | None = None,
        certificate: bytes | None = None,
        key: bytes | None = None,
        timeout: float = 60.0,
    ) -> None:
        self._connection = Connection(target, token, ca, certificate, key, timeout)
        self.info: Message = self._connection.info
        self.layers = tuple(sorted(shapes_of(self.info.model)))
        self.num_layers = len(self.layers) + len(self.info.model.without_attention)

    def stats(self) -> Message:
        """The server's GetStatsResponse: its pages, sessions and prefix hits."""
        return self._connection.call("GetStats")

    def session(self, *, transport: str = "inline") -> Session:
        """Opens a session, or raises the server's reason for refusing one.

        Its arrays travel "inline", in the messages. On the server's host they can go through "shm",
        which is shared memory, or stay on the GPU with "cuda-ipc", which takes torch tensors.
        """
        return Session(self._connection, transport)

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        q_lens: Sequence[int] | None = None,
        kv_lens: Sequence[int] | None = None,
        causal: bool = False,
        window: tuple[int, int] = (-1, -1),
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Array | None = None,
        alibi_slopes: Array | None = None,
        return_lse: bool = False,
    ) -> Array:
        """Attention over these arrays alone, in any shape that the server's backend takes.

        Arrays are [tokens, heads, dim]. They are one sequence, unless `q_lens` and `kv_lens` divide
        them into several. The other arguments and the result are those of quire.attention.
        """
        refuse_tracing("Client.attend")
        queries, heads, key_dim = shape_of("q", q)
        keys, kv_heads, _ = shape_of("k", k)
        value_dim = shape_of("v", v)[2]
        dtype = dtype_name(q.dtype)
        window_left, window_right = window_pair(window)
        response = self._connection.call(
            "Attend",
            shape={
                "query_heads": heads,
                "kv_heads": kv_heads,
                "key_dim": key_dim,
                "value_dim": value_dim,
                "data_type": data_type_of("q", dtype),
                "causal": causal,
                "window_left": window_left,
                "window_right": window_right,
            },
            query_lengths=[queries] if q_lens is None else int32_list("q_lens", q_lens),
            kv_lengths=[keys] if kv_lens is None else int32_list("kv_lens", kv_lens),
            query=inline(q),
            key=inline(require("k", k, (keys, kv_heads, key_dim), dtype)),
            value=inline(require("v", v, (keys, kv_heads, value_dim), dtype)),
            scores=scores(scale, soft_cap, sinks, alibi_slopes),
            return_lse=return_lse,
        )
        arrays = unpack_inline(response, results_of(q, value_dim, return_lse))
        return tuple(arrays) if return_lse else arrays[0]

    def benchmark(
        self,
        *,
        suites: Sequence[str] = (),
        filter: str = "",
        check: bool = False,
        quick: bool = False,
    ) -> Iterator[Message]:
        """Runs `quire bench` on the server's device, and yields each case's BenchmarkResponse.

        It is refused while any session is open. Closing the iterator cancels the run.
        """
        if isinstance(suites, str):
            raise TypeError(f"suites is {suites!r}, but must be a list, such as [{suites!r}]")
        return self._connection.stream(
            "Benchmark", suites=suites, filter=filter, check=check, quick=quick
        )

    def close(self) -> None:
        """Ends the connection and its sessions."""
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
