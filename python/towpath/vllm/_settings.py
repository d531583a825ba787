"""The connector's configuration."""

from dataclasses import dataclass, fields
from typing import Any

from towpath import _arguments, _rdma
from towpath._errors import InvalidArgument


@dataclass(frozen=True)
class Settings(_rdma.RdmaOptions):
    """The keys of `kv_connector_extra_config`."""

    model: str
    node: str | list[str] = "127.0.0.1:7411"
    revision: str | None = None
    timeout: float = 10.0
    credentials: str | None = None
    require: str | None = None
    tls: bool = False
    max_event_blocks: int = 262_144

    @classmethod
    def of(cls, config: Any) -> "Settings":
        given = config.kv_transfer_config.kv_connector_extra_config
        known = [*(each.name for each in fields(cls) if not each.kw_only), *_rdma.NAMES]
        if unknown := sorted(set(given) - set(known)):
            raise InvalidArgument(
                f"kv_connector_extra_config has no key {unknown[0]!r}; known: {', '.join(known)}"
            )
        made = cls(**{"model": config.model_config.served_model_name, **given})
        if not made.node or not isinstance(made.node, str | list | tuple):
            raise InvalidArgument('node must be "HOST:PORT", the path of a socket, or a list')
        for address in made.addresses:
            _arguments.text("node", address)
        if not _arguments.amount("timeout", made.timeout):
            raise InvalidArgument("timeout must be more than 0 seconds")
        if not isinstance(made.tls, bool):
            raise InvalidArgument(f"tls must be true or false, not {made.tls!r}")
        _arguments.whole("max_event_blocks", made.max_event_blocks)
        for name in ("model", "revision"):
            _arguments.raw(name, getattr(made, name))
        for name in ("credentials", "require"):
            _arguments.text(name, getattr(made, name) or "")
        _rdma.native(given)
        return made

    @property
    def addresses(self) -> list[str]:
        return [self.node] if isinstance(self.node, str) else list(self.node)

    @property
    def lookup_timeout(self) -> float:
        """Shorter, since a request waits for it with nothing to show."""
        return self.timeout / 5


def starting_revision(config: Any, settings: Settings) -> str | None:
    """A name for the weights as loaded, if one can be trusted. Any number of ranks can share it."""
    if config.load_config.load_format == "dummy":
        # A trainer starts its engines on random weights, and sends the real ones later.
        return settings.revision and f"{settings.revision} with dummy weights"
    from_hub = config.load_config.load_format in ("auto", "hf", "safetensors")
    commit = getattr(config.model_config.revision, "resolved", None)
    return settings.revision or (commit if from_hub else None)
