import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from towpath import _arguments, _foreign_relays, _gpu, _native
from towpath._errors import InvalidArgument, NoCapableBackend, NotFound
from towpath._relay import Relay
from towpath.backends import _submit

_Factory = TypeVar("_Factory", bound=Callable[..., Any])
_factories: dict[str, Callable[..., Any]] = {}


def _flag(_name: str, value: Any) -> bool:
    return bool(value)


_NATIVE_OPTIONS: dict[str, Callable[[str, Any], object]] = {
    "credits": _arguments.whole,
    "slot_size_mb": _arguments.amount,
    "rank": _arguments.whole,
    "world_size": _arguments.whole,
    "listen": _arguments.text,
    "advertise": _arguments.text,
    "credentials": _arguments.path,
    "socket": _arguments.path,
    "read_peer_memory": _flag,
    "tls": _flag,
    "rdma_device": _arguments.text,
    "rdma_port": _arguments.whole,
    "rdma_gid_index": lambda name, value: _arguments.whole(name, value, -1),
    "transport_settings": _arguments.table,
}


def register_relay(name: str, *, priority: int = 0) -> Callable[[_Factory], _Factory]:
    """A decorator for a class or function that `create_relay(name, ...)` is to call.

    It gets the options that its signature takes. A name that exists is replaced, with a warning.
    """

    def register(factory: _Factory) -> _Factory:
        _foreign_relays.register()
        _native.add_relay_type(_arguments.text("name", name), priority)
        _factories[name] = factory
        return factory

    return register


def _accepted_by(factory: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return options
    return {key: value for key, value in options.items() if key in parameters}


def _registered_type(name: str, on_cuda: bool) -> str:
    """Empty if no relay type has that name, which may still be the name of a transport."""
    _foreign_relays.register()
    try:
        return _submit(lambda: _native.select_backend("relay", name, "create", {}, on_cuda))
    except NotFound:
        return ""


@overload
def create_relay(
    name: Literal["auto", "shm", "tcp", "rdma", "cuda", "nccl"] = "auto", **options: Any
) -> Relay: ...
@overload
def create_relay(name: str, **options: Any) -> Any: ...
def create_relay(name: str = "auto", **options: Any) -> Any:
    """Makes a relay of the named type. Options that are meant for other types are ignored."""
    device = str(options.get("device") or "cpu")
    kind = device.partition(":")[0]
    name = _arguments.text("name", name)
    chosen = _registered_type(name, kind == "cuda")
    if chosen in _factories:
        return _factories[chosen](**_accepted_by(_factories[chosen], options))
    if kind not in ("cpu", "cuda"):
        raise InvalidArgument(f'device must be "cpu" or "cuda", not {device!r}')
    is_foreign = chosen in _foreign_relays.PACKAGES
    if is_foreign and kind != "cpu":
        raise NoCapableBackend(f"the relay type {chosen} takes only CPU memory, not {device}")
    native = _native.RelayOptions()
    if kind == "cuda":
        native.use_gpu(_gpu.index_of(device))
    for key, convert in _NATIVE_OPTIONS.items():
        if options.get(key) is not None:
            setattr(native, key, convert(key, options[key]))
    if is_foreign:
        return _foreign_relays.create(chosen, native, options)
    made = _submit(lambda: _native.create_relay(chosen or name, native))
    return Relay(made, str(options.get("engine_id", "")), device)
