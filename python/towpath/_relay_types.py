import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from towpath import _arguments, _foreign_relays, _gpu, _native, _rdma
from towpath._errors import InvalidArgument, NoCapableBackend, NotFound
from towpath._relay import Relay
from towpath.backends import _submit

_Factory = TypeVar("_Factory", bound=Callable[..., Any])
_factories: dict[str, Callable[..., Any]] = {}


_NATIVE_OPTIONS: dict[str, Callable[[str, Any], object]] = {
    "credits": _arguments.whole,
    "slot_size_mb": _arguments.amount,
    "rank": _arguments.whole,
    "world_size": _arguments.whole,
    "listen": _arguments.text,
    "advertise": _arguments.text,
    "data_port": _arguments.whole,
    "credentials": _arguments.path,
    "socket": _arguments.path,
    "read_peer_memory": _arguments.flag,
    "tls": _arguments.flag,
    "transport_settings": _arguments.table,
}


def register_relay(name: str, *, priority: int = 0) -> Callable[[_Factory], _Factory]:
    """A decorator for a class or function that `create_relay(name, ...)` is to call.

    It gets the options that its signature takes. A name that exists is replaced, with a warning.
    """
    name = _arguments.text("name", name)
    priority = _arguments.whole("priority", priority, -(2**31))

    def register(factory: _Factory) -> _Factory:
        if not callable(factory):
            raise _arguments.refusal("the factory of a relay type", "a class or function", factory)
        _foreign_relays.register()
        _native.add_relay_type(name, priority)
        _factories[name] = factory
        return factory

    return register


def _warn_of_unknown(options: dict[str, Any]) -> None:
    known = [*_NATIVE_OPTIONS, *_rdma.NAMES, "device", "engine_id", *_foreign_relays.OPTIONS]
    for factory in tuple(_factories.values()):
        # A built-in has no signature.
        with contextlib.suppress(ValueError):
            known += inspect.signature(factory).parameters
    for key in options:
        _arguments.warn_if_unknown("no relay type has the option", key, known)


def _accepted_by(factory: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return options
    _warn_of_unknown(options)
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
    """Makes a relay of the named type. Options that are meant for other types are ignored.

    One that no type knows gets a warning.
    """
    given = options.get("device")
    device = "cpu" if given is None else _arguments.label("device", given) or "cpu"
    kind = device.partition(":")[0]
    name = _arguments.text("name", name)
    chosen = _registered_type(name, kind == "cuda")
    if chosen in _factories:
        return _factories[chosen](**_accepted_by(_factories[chosen], options))
    _warn_of_unknown(options)
    engine_id = _arguments.label("engine_id", options.get("engine_id", ""))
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
    native.use_rdma(_rdma.native(options))
    if is_foreign:
        return _foreign_relays.create(chosen, native, options | {"device": device})
    made = _submit(lambda: _native.create_relay(chosen or name, native))
    return Relay(made, engine_id, device)
