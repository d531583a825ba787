import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from towpath import _arguments, _native
from towpath._errors import InvalidArgument, Unsupported, from_code
from towpath._foreign_relays.engine import Engine
from towpath._relay import Metadata, Relay


class ForeignRelay(Relay):
    """The native relay over a library. Its metadata also names its type and version."""

    def __init__(
        self,
        kind: str,
        engine_type: Callable[[Mapping[str, Any], str], Engine],
        native_options: _native.RelayOptions,
        options: Mapping[str, Any],
    ) -> None:
        start_engine = functools.partial(engine_type, options)
        native, self._quarantined = _native.create_mover_relay(kind, native_options, start_engine)
        super().__init__(
            native, str(options.get("engine_id", "")), str(options.get("device") or "cpu")
        )
        self._kind = kind
        self._pool_bytes = self.stats()["pool_bytes"]

    def borrow(self, *_: object, **__: object) -> NoReturn:
        # Asking the sender first would use up the put.
        raise Unsupported(f"the relay type {self._kind} has no borrow")

    borrow_async = borrow

    def explain(self, metadata: Metadata) -> dict[str, Any]:
        _native.check_metadata(self._received(metadata))
        return {"transport": self._kind, "reasons": []}

    def stats(self) -> dict[str, int]:
        counts = super().stats()
        counts["quarantined_bytes"] += self._quarantined()
        return counts

    def _sources(self, tensor: Any) -> list[_native.Tensor]:
        """A library reads only the pool, so a larger put is refused at once."""
        views = _arguments.tensors(tensor, writable=False)
        if (size := sum(each.nbytes for each in views)) > self._pool_bytes:
            raise InvalidArgument(
                f"a put of {size} bytes does not fit the relay's pool of {self._pool_bytes};"
                " raise credits or slot_size_mb"
            )
        return views

    def _describe(self, put: _native.Call) -> dict[str, Any]:
        return put.metadata() | {"relay": self._kind, "version": _native.MOVER_VERSION}

    def _received(self, metadata: Metadata) -> Metadata:
        match metadata:
            case {"relay": self._kind, "version": _native.MOVER_VERSION, **rest}:
                return rest
            case {"relay": self._kind, "version": int(version)}:
                raise from_code(
                    "protocol",
                    f"the put is from a {self._kind} relay of version {version}, and this one has"
                    f" version {_native.MOVER_VERSION}; give both stages the same release",
                )
        raise InvalidArgument(
            f"the metadata is malformed: it is not from a put of the type {self._kind}"
        )
