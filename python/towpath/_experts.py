import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from towpath import _arguments, _native, _rdma
from towpath._errors import InvalidArgument
from towpath.backends import _submit


class _HostItems(NamedTuple):
    address: str
    transport: str
    #: Why it gets no calls. Empty while it does.
    problem: str
    #: Its kernel, that kernel's version and its weights' format.
    numerics: str
    experts: int
    #: The requests that it has served on this connection.
    answered: int
    #: Whether a request to it is overdue, so that other replicas are preferred.
    late: bool


class ExpertHost(_HostItems):
    # Programs unpack the tuple, so what is added to it is an attribute and no item.
    #: Why it gets some or all calls only as a last resort. Empty if it shares the load.
    standby: str = ""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, standby={self.standby!r})"


class ExpertModel(NamedTuple):
    name: str
    hidden_size: int
    experts_a_layer: int
    #: Those that have experts.
    layers: list[int]


class ExpertCounters(NamedTuple):
    calls: int
    retries: int
    hedges: int
    #: Rows from a replica whose kernel or quantisation gives other bits.
    other_numerics_rows: int


class ExpertIdentity(NamedTuple):
    """What shapes the experts' output, for the key of a cache of anything computed from it."""

    #: Covers all values of each expert, and the kernel and quantisation that serve it now. It is
    #: empty if that cannot be known, as for an expert that a gRPC worker serves.
    digest: str
    #: If it is the same before and after some calls, then `digest` held for all of them.
    stamp: int


class ExpertProof:
    """What `Experts.verify` has read of an engine's checkpoint."""

    def __init__(self, native: _native.ExpertProof) -> None:
        self._native = native
        #: How many experts the model has, and how many of those are compared by all their values.
        self.experts, self.compared = native.experts, native.compared


class Experts:
    """Runs one model's experts on their hosts. Any number of threads may share it.

    `node` is "HOST:PORT" or a list of those, of which one must be up; a dict also gives each its
    transport. With `discover`, the other hosts of their cluster are used too. None is a host inside
    this process, whose `settings` are the keys of a configuration file. A list may also have
    workers that serve Expert Kit's call, as "grpc://HOST:PORT".
    """

    def __init__(
        self,
        node: str | Sequence[str] | Mapping[str, str | None] | None,
        *,
        model: str | None = None,
        require: str | None = None,
        tls: bool = False,
        credentials: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        connect_timeout: float = 10.0,
        discover: bool = True,
        rdma_device: str | Sequence[str] | None = None,
        rdma_port: int | None = None,
        rdma_gid_index: int | None = None,
        rdma_traffic_class: int | None = None,
        rdma_service_level: int | None = None,
        rdma_pkey_index: int | None = None,
    ) -> None:
        rdma = _rdma.native(locals())
        listed = [] if node is None else _arguments.addresses("node", node)
        embedded = _arguments.node_settings(settings)
        if embedded and listed:
            raise InvalidArgument("settings are for a node inside this process; pass None as node")
        transports = node.values() if isinstance(node, Mapping) else [None] * len(listed)
        hosts = [
            (address, _arguments.optional_text("a transport in node", transport))
            for address, transport in zip(listed, transports, strict=True)
        ]
        # The proofs that have held since the last reset.
        self._proven: weakref.WeakSet[ExpertProof] = weakref.WeakSet()
        self._native = _submit(
            lambda: _native.open_experts(
                hosts,
                embedded,
                _arguments.raw("model", model),
                _arguments.optional_path("credentials", credentials),
                _arguments.optional_text("require", require),
                _arguments.flag("tls", tls),
                _arguments.amount("connect_timeout", connect_timeout),
                _arguments.flag("discover", discover),
                rdma,
            )
        )

    def forward(
        self,
        layer: int,
        x: Any,
        expert_ids: Any,
        weights: Any,
        out: Any,
        *,
        timeout: float = 30.0,
        trace: Mapping[str, str] | None = None,
    ) -> None:
        """Sets each row of `out` to the weighted sum of its token's experts.

        `x` and `out` are [tokens, hidden], and the others [tokens, top_k]. A slot with the id -1 is
        skipped. `trace` has the W3C "traceparent" and "tracestate", as OpenTelemetry's `inject`
        writes them.
        """
        self._forward(layer, x, expert_ids, weights, out, timeout, trace)

    def _forward(
        self,
        layer: int,
        x: Any,
        expert_ids: Any,
        weights: Any,
        out: Any,
        timeout: float,
        trace: Mapping[str, str] | None = None,
        meanwhile: Callable[[], object] | None = None,
        yield_cores: bool = False,
    ) -> None:
        """`meanwhile` runs once the requests are sent, on this thread. It must not touch `out`.

        With `yield_cores`, this thread's OpenMP team sleeps from then until the call ends.
        """
        parent = state = None
        if trace is not None:
            if not isinstance(trace, Mapping):
                raise InvalidArgument(f"trace must be a dict, not {type(trace).__name__}")
            parent, state = trace.get("traceparent"), trace.get("tracestate")
        self._native.forward(
            layer, x, expert_ids, weights, out, timeout, parent, state, meanwhile, yield_cores
        )

    def verify(
        self,
        checkpoint: str | os.PathLike[str] | ExpertProof,
        *,
        max_bytes: int | None = 4 << 30,
        config: Mapping[str, Any] | None = None,
    ) -> ExpertProof:
        """Proves that the hosts have the experts of `checkpoint`, and refuses any that do not.

        `checkpoint` is a folder, or a name in the hub's cache. The proof holds until `reset`; pass
        it in after that to verify again with no reading. It reads a few values of every expert, and
        `max_bytes` of experts whole, or all with None. `config` has the values that the engine uses
        instead of config.json's.

        Raises `InvalidArgument` if they differ, and `Unsupported` if the weights cannot be read.
        """
        proven = self._proven
        if isinstance(checkpoint, ExpertProof):
            self._native.verify_again(checkpoint._native)
            proof = checkpoint
        else:
            folder = os.fsencode(_arguments.path("checkpoint", checkpoint))
            most = 2**63 - 1
            limit = most if max_bytes is None else _arguments.whole("max_bytes", max_bytes, 0, most)
            try:
                changes = json.dumps({**({} if config is None else config)})
            except (TypeError, ValueError, RecursionError) as problem:
                raise InvalidArgument(
                    f"config must be a dict of JSON's values: {problem}"
                ) from None
            proof = ExpertProof(self._native.verify(folder, limit, changes))
        proven.add(proof)
        return proof

    def _verify_if_reset(self, proof: ExpertProof) -> None:
        if proof not in self._proven:
            self.verify(proof)

    def identity(self) -> ExpertIdentity:
        return ExpertIdentity(*self._native.identity())

    def missing(self) -> dict[int, list[int]]:
        """The ids of the experts that no host in use has, by their layers."""
        return self._native.missing()

    @property
    def model(self) -> ExpertModel:
        return ExpertModel(*self._native.model())

    def hosts(self) -> list[ExpertHost]:
        hosts = []
        for row in self._native.hosts():
            hosts.append(ExpertHost(*row[:-1]))
            hosts[-1].standby = row[-1]
        return hosts

    def counters(self) -> ExpertCounters:
        return ExpertCounters(*self._native.counters())

    def select(self, layer: int, expert: int) -> str:
        """The address of the replica that would get this expert's rows now."""
        return self._native.select(
            _arguments.whole("layer", layer), _arguments.whole("expert", expert)
        )

    def add_host(self, address: str, transport: str | None = None) -> None:
        """A host that is down is no error; it is used once it is up."""
        self._native.add_host(
            _arguments.text("address", address), _arguments.optional_text("transport", transport)
        )

    def reconnect(self, address: str) -> None:
        self._native.reconnect(_arguments.text("address", address))

    def deregister(self, address: str) -> None:
        """Calls in flight go to other replicas."""
        self._native.deregister(_arguments.text("address", address))

    def reset(self) -> None:
        """Reconnects to all hosts, and takes the weights that they have now."""
        # Also afterwards, since another thread may verify just before the reset takes effect.
        self._proven = weakref.WeakSet()
        try:
            self._native.reset()
        finally:
            self._proven = weakref.WeakSet()

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> "Experts":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
