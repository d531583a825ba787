"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

#: When the weights last changed; a request's adapter, and how often that has changed.
Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Scope:
    """What a request's blocks are kept under, and computed with."""

    salt: str | None
    revision: str
    stamp: Stamp
    #: The adapter's id, and the digest that the keys cover.
    adapter: tuple[int, str] | None


@dataclass(frozen=True)
class Run:
    """Consecutive blocks of one group, from block `first` on."""

    group: int
    first: int
    keys: list[bytes]
    pages: list[int]
    #: The group and key of the block that must not be evicted before these.
    parent: tuple[int, bytes] | None


@dataclass(frozen=True)
class Order:
    """What to load or to save for one request."""

    request_id: str
    scope: Scope
    runs: list[Run]
    #: The blocks are loaded as `Layout.legacy_layers` describes them.
    is_legacy: bool = False


@dataclass
class Step(KVConnectorMetadata):
    loads: list[Order] = field(default_factory=list)
    saves: list[Order] = field(default_factory=list)
    #: Pages that this step gives to a new owner, so earlier saves must be done with them.
    reused: set[int] = field(default_factory=set)
    #: The step must not end before its saves have.
    waits_for_saves: bool = False
    #: No request is running, so a worker holds nothing up by waiting for a load.
    idle: bool = False
    #: How often vLLM's prefix cache has been reset. Each time, the workers read their weights.
    resets: int = 0
    #: How often the user has had the workers run something. They read their weights then too.
    user_calls: int = 0
    #: A rank has reported that its remote experts changed, so all ranks look at theirs again.
    experts_changed: bool = False
    #: A request is waiting to be admitted, or runs. Otherwise the engine may be asleep, with its
    #: weights unmapped.
    is_awake: bool = False
    #: The scheduler has not yet heard how the workers store their blocks.
    wants_layout: bool = False


@dataclass(frozen=True)
class Weights:
    """The state of some ranks' weights. All ranks count alike, as all get the same calls."""

    #: For each rank; None while the weights are those of the revision that the engine started on.
    fingerprints: dict[int, str | None]
    #: The number of the last reading of the weights at which any of the ranks found a change.
    updates: int
    adapter_updates: dict[int, int]
    #: The step's `resets` and `user_calls` at the last reading.
    seen: tuple[int, int]
    #: Why no key can describe the model as it is now.
    unknown: str | None = None

    def stamp(self, adapter: int) -> Stamp:
        """`adapter` is its id, or 0."""
        return self.updates, adapter, self.adapter_updates.get(adapter, 0)


class Layer(NamedTuple):
    """One tensor's part of a block, in bytes and over the heads of all ranks that share a node."""

    heads: int
    key_size: int
    value_size: int
    opaque: bool
    group: int
    stage: int


@dataclass(frozen=True)
class Layout:
    """How the ranks that share a node store their blocks."""

    layers: list[Layer]
    block_tokens: int
    #: Whatever decides how a page's bytes are arranged, on all ranks.
    page_format: str
    #: These ranks, if others have another node. It is part of their keys.
    ranks: list[int] | None
    #: A short name for all that must be equal for two engines to share blocks.
    namespace: str
    #: The first release stored every rank's copy of a head. Where that differs from `layers`, its
    #: blocks are loaded too, and then saved anew.
    legacy_layers: list[Layer] | None = None


@dataclass(frozen=True)
class Report(KVConnectorWorkerMetadata):
    """The workers' news. It takes the place of vLLM's handshake, of which a `MultiConnector` passes
    on only one child's."""

    #: The first rank's.
    layout: Layout | None = None
    weights: Weights | None = None
    #: For each rank for which it has changed, whether its node answers.
    connected: dict[int, bool] = field(default_factory=dict)
    #: For each failed load, the most tokens that are worth another try.
    shortfalls: dict[str, int] = field(default_factory=dict)
    #: Some rank's remote experts no longer compute what `weights` last said.
    experts_changed: bool = False

    def aggregate(self, other: "Report") -> "Report":
        weights = self.weights or other.weights
        if self.weights and other.weights:
            both = self.weights.fingerprints | other.weights.fingerprints
            updates = max(self.weights.updates, other.weights.updates)
            unknown = self.weights.unknown or other.weights.unknown
            weights = replace(self.weights, fingerprints=both, updates=updates, unknown=unknown)
        shortfalls = dict(self.shortfalls)
        for request_id, tokens in other.shortfalls.items():
            shortfalls[request_id] = min(tokens, shortfalls.get(request_id, tokens))
        connected = self.connected | other.connected
        changed = self.experts_changed or other.experts_changed
        return Report(self.layout or other.layout, weights, connected, shortfalls, changed)
