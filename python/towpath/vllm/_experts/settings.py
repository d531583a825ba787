"""The plugin's configuration."""

from dataclasses import dataclass, fields
from typing import Any

from towpath import _arguments, _rdma
from towpath._errors import InvalidArgument
from towpath._ranges import parse_ranges
from towpath.vllm._experts import KEY


@dataclass(frozen=True)
class ExpertSettings(_rdma.RdmaOptions):
    node: str | list[str] | dict[str, str | None]
    #: The layers whose experts all stay in vLLM, and the experts that stay in every other layer.
    local_layers: tuple[int, ...] = ()
    local_ids: tuple[int, ...] = ()
    #: A path is the checkpoint that the hosts must have, instead of the engine's own.
    verify: bool | str = True
    timeout: float = 30.0
    model: str | None = None
    credentials: str | None = None
    require: str | None = None
    tls: bool = False
    discover: bool = True

    @classmethod
    def within(cls, additional_config: Any) -> "ExpertSettings | None":
        if not isinstance(additional_config, dict) or KEY not in additional_config:
            return None
        try:
            return cls._of(additional_config[KEY])
        except InvalidArgument as problem:
            raise InvalidArgument(f"{KEY}: {problem}") from None

    @classmethod
    def _of(cls, given: Any) -> "ExpertSettings":
        if not isinstance(given, dict):
            raise _arguments.refusal("the value", 'like {"node": "HOST:PORT"}', given)
        known = [*(each.name for each in fields(cls) if not each.kw_only), *_rdma.NAMES]
        if unknown := [name for name in given if name not in known]:
            raise InvalidArgument(f"there is no setting {unknown[0]!r}; known: {', '.join(known)}")
        if not given.get("node") or not isinstance(given["node"], str | list | tuple | dict):
            wanted = 'a host\'s "HOST:PORT", or a list of those'
            raise _arguments.refusal("node", wanted, given.get("node"))
        values: dict[str, Any] = dict(given)
        for name in ("local_layers", "local_ids"):
            values[name] = parse_ranges(name, given.get(name, ""))
        made = cls(**values)
        _arguments.addresses("node", made.node)
        if not isinstance(made.verify, bool | str) or made.verify == "":
            raise _arguments.refusal("verify", "true, false or a checkpoint's path", made.verify)
        if isinstance(made.timeout, bool) or not _arguments.amount("timeout", made.timeout):
            raise _arguments.refusal("timeout", "more than 0 seconds", made.timeout)
        for name in ("tls", "discover"):
            if not isinstance(getattr(made, name), bool):
                raise _arguments.refusal(name, "true or false", getattr(made, name))
        for name in ("model", "credentials", "require"):
            _arguments.optional_text(name, getattr(made, name))
        _rdma.native(given)
        return made
