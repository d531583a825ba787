"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field, replace

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

#: How often the weights may have changed; a request's adapter, and how often that has changed.
Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Order:
    """Consecutive blocks of one request, to load or to save."""

    request_id: str
    keys: list[bytes]
    parent: bytes | None
    pages: list[int]
    salt: str | None
    revision: str
    stamp: Stamp
    #: The adapter's id, and the digest that the keys cover.
    adapter: tuple[int, str] | None


@dataclass
class Step(KVConnectorMetadata):
    loads: list[Order] = field(default_factory=list)
    saves: list[Order] = field(default_factory=list)
    #: Pages that this step gives to a new owner, so earlier saves must be done with them.
    reused: set[int] = field(default_factory=set)
    #: The step must not end before its saves have.
    waits_for_saves: bool = False
    #: How often vLLM's prefix cache has been reset. Each time, the workers read their weights.
    resets: int = 0


@dataclass(frozen=True)
class Weights(KVConnectorWorkerMetadata):
    """The state of some ranks' weights. All ranks count alike, as all get the same calls."""

    #: For each rank; None while the weights are those of the revision that the engine started on.
    fingerprints: dict[int, str | None]
    updates: int
    adapter_updates: dict[int, int]
    resets: int

    def aggregate(self, other: "Weights") -> "Weights":
        return replace(self, fingerprints=self.fingerprints | other.fingerprints)

    def stamp(self, adapter: tuple[int, str] | None) -> Stamp:
        number = adapter[0] if adapter else 0
        return self.updates, number, self.adapter_updates.get(number, 0)


@dataclass(frozen=True)
class Geometry:
    """A block as the node sees it: bytes, over the heads of all ranks."""

    key_shapes: list[tuple[int, int]]
    value_shapes: list[tuple[int, int]]
    block_tokens: int


@dataclass(frozen=True)
class Handshake(KVConnectorHandshakeMetadata):
    geometry: Geometry
    #: Whatever decides how a page's bytes are arranged.
    page_format: str
    weights: Weights
