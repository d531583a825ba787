from collections.abc import Callable, Mapping
from typing import Any, Protocol

#: Says whether a read has ended, and raises if it failed. Until either, its target may be written.
Poll = Callable[[], bool]


class Engine(Protocol):
    """What a library must do. Any thread may call it."""

    #: What a receiver's engine needs to read from this one.
    card: str

    def __init__(self, host: str, address: int, size: int, options: Mapping[str, Any]) -> None:
        """Starts on `host`, and registers the memory at `address`."""

    def start_read(self, card: str, remote: int, local: int, size: int) -> Poll:
        """May block while it connects."""

    def forget(self, card: str) -> None:
        """Frees what it holds for a sender, from which no read is in flight."""

    def close(self) -> None:
        """No read is in flight. The memory is freed afterwards."""
