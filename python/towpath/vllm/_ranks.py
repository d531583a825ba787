"""How the ranks of one engine agree on their blocks, at the start.

A block is visible once all its parts are on one node. So the ranks that share a node, of every
pipeline stage, store parts of the same blocks, and ranks with another node store blocks of their
own.
"""

import socket
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group

from towpath._errors import Error, Unsupported
from towpath.vllm._client import Client
from towpath.vllm._groups import Groups
from towpath.vllm._identity import digest
from towpath.vllm._messages import Layer, Layout
from towpath.vllm._pages import Shape
from towpath.vllm._settings import Settings


@dataclass(frozen=True)
class Rank:
    """What a rank tells the others."""

    stage: int
    #: By vLLM's group. A stage may have no layer of some.
    shapes: dict[int, list[Shape]]
    page_tokens: set[int]
    page_formats: list[str]
    fingerprint: str | None
    #: Its machine with the addresses that it was given, and the node that answers there, or 0.
    place: tuple[str, ...]
    node: int


@dataclass(frozen=True)
class Share:
    """One rank's share of its node's blocks."""

    layout: Layout
    stage: int
    rank: int
    ranks: int


def _gather(group: Any, value: Any) -> list[Any]:
    values = [value] * int(group.world_size)
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def own_number() -> int:
    tensor, pipeline = get_tp_group(), get_pp_group()
    return int(pipeline.rank_in_group * tensor.world_size + tensor.rank_in_group)


def gather(own: Rank) -> list[Rank]:
    """Of all ranks, by number. Every rank must call it."""
    stages = _gather(get_pp_group(), _gather(get_tp_group(), own))
    return [each for stage in stages for each in stage]


def gather_replicas(config: Any, value: str) -> list[str]:
    """Of the data-parallel engines that share a model's experts between them."""
    if config.parallel_config.enable_elastic_ep:
        # An engine that joins later would wait for the others in vain.
        return [value]
    return _gather(get_dp_group(), value)


def whereabouts(config: Any, settings: Settings) -> tuple[tuple[str, ...], int]:
    """A rank's `place` and `node`. One address can lead to another node on each machine."""
    place = (socket.gethostname(), *settings.addresses)
    if config.parallel_config.world_size == 1:
        return place, 0
    try:
        client = Client(settings, Layout([Layer(1, 1, 0, False, 0, 0)], 1, "", None, ""))
    except Error:
        return place, 0
    connection = client.connection()
    client.close()
    return place, connection.node if connection else 0


def page_format_of(ranks: list[Rank], groups: Groups) -> str:
    formats = {each.stage: each.page_formats for each in ranks}
    listed = [each for stage in formats.values() for each in stage]
    if len(listed) == 1 and not groups.opaque:
        return listed[0]
    # Engines whose layers are grouped, or whose blocks are cut, in another way share nothing.
    return digest(listed, [(each.kind, each.block_size) for each in groups.all])


def share_of(number: int, ranks: list[Rank], groups: Groups, namespace: str) -> Share:
    nodes = [each.node for each in ranks]
    homes = nodes if all(nodes) else [each.place for each in ranks]
    beside = [other for other, home in enumerate(homes) if home == homes[number]]
    page_tokens = set().union(*(each.page_tokens for each in ranks))
    if len(page_tokens) != 1:
        raise Unsupported(f"the layers' pages differ in their tokens: {sorted(page_tokens)}")
    stages: dict[int, list[int]] = {}
    for other in beside:
        stages.setdefault(ranks[other].stage, []).append(other)
    layers, legacy_layers = [], []
    for stage, members in stages.items():
        is_whole = len(members) == sum(each.stage == stage for each in ranks)
        for index, shapes in ranks[members[0]].shapes.items():
            for heads, key_size, value_size, shards, is_declared in shapes:
                rest = key_size, value_size, groups.opaque, groups.number(index), stage
                layers.append(Layer(heads * (shards if is_whole else len(members)), *rest))
                legacy_layers.append(Layer(heads * (shards if is_declared else len(ranks)), *rest))
    # The first release served only one group and one stage, on one node.
    was_served = len(groups.all) == len(stages) == 1 and len(beside) == len(ranks)
    layout = Layout(
        layers,
        page_tokens.pop(),
        page_format_of(ranks, groups),
        beside if len(beside) < len(ranks) else None,
        namespace,
        legacy_layers if was_served and legacy_layers != layers else None,
    )
    own = stages[ranks[number].stage]
    return Share(layout, ranks[number].stage, own.index(number), len(own))
