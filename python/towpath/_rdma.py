"""The RDMA settings, which caches, routers, relays and the engines' adapters all take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from towpath import _arguments, _native


@dataclass(frozen=True, kw_only=True)
class RdmaOptions:
    """None leaves a setting at its default. docs/rdma.md describes each."""

    rdma_device: str | Sequence[str] | None = None
    rdma_port: int | None = None
    rdma_gid_index: int | None = None
    rdma_traffic_class: int | None = None
    rdma_service_level: int | None = None
    rdma_pkey_index: int | None = None


NAMES = tuple(each.name for each in fields(RdmaOptions))


def _names(name: str, value: Any) -> str:
    listed = value if isinstance(value, list | tuple) else [value]
    return ",".join(_arguments.text(name, each) for each in listed)


def among(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options` that are RDMA's, and that are set."""
    return {name: options[name] for name in NAMES if options.get(name) is not None}


def native(options: Mapping[str, Any]) -> _native.RdmaSettings:
    settings = _native.RdmaSettings()
    for name, value in among(options).items():
        if name == "rdma_device":
            settings.device = _names(name, value)
        else:
            least = -1 if name == "rdma_gid_index" else 0
            setattr(settings, name.removeprefix("rdma_"), _arguments.whole(name, value, least))
    return settings
