import collections
import contextlib
import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface

from towpath._block_store import DEFAULT_NODE, OPTIONS, check_option_names
from towpath._errors import InvalidArgument, Unsupported
from towpath.lmcache._l2_objects import Objects
from towpath.lmcache._l2_parents import Parents, names_of, parents_by_order
from towpath.lmcache._l2_tasks import Tasks

try:
    from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
except ImportError as problem:
    raise Unsupported(f"Towpath's L2 adapter needs LMCache 0.5.7 or later: {problem}") from None

# The threads mostly wait: for a copy, for room, or for a slow tier.
_THREADS = 8
_ACCOUNTED_KEYS = 1 << 18


def _bitmap(flags: Sequence[bool]) -> Any:
    bitmap = Bitmap(len(flags))
    bitmap.batched_set(list(itertools.compress(range(len(flags)), flags)))
    return bitmap


def _check_lengths(keys: Sequence[Any], objects: Sequence[Any]) -> None:
    if len(keys) != len(objects):
        raise InvalidArgument(f"{len(keys)} keys need as many objects, not {len(objects)}")


class TowpathL2Adapter(L2AdapterInterface):
    """Keeps the objects of LMCache's multiprocess server in a Towpath node or cluster.

    A lock is a lease in the node. While the node is away, every key is a miss.
    """

    def __init__(self, params: Mapping[str, Any] | None = None, l1_memory_desc: Any = None) -> None:
        super().__init__()
        options = {name: value for name, value in (params or {}).items() if value is not None}
        check_option_names(options, OPTIONS, "adapter_params.")
        self._node = options.get("node", DEFAULT_NODE)
        self._parents = Parents()
        self._lock = threading.Lock()
        self._closed = False
        self._being_stored: dict[bytes | None, threading.Event] = {}
        # What LMCache has been told is stored. The node evicts without notice, so a key leaves
        # only once a lookup misses it, or once it is the oldest of too many.
        self._accounted: collections.OrderedDict[Any, int] = collections.OrderedDict()
        self._accounting = threading.RLock()
        with contextlib.ExitStack() as opened:
            self._objects = opened.enter_context(contextlib.closing(Objects(options)))
            self._stores, self._lookups, self._loads = (
                opened.enter_context(contextlib.closing(Tasks(kind, _THREADS)))
                for kind in ("store", "lookup", "load")
            )
            opened.pop_all()

    def get_store_event_fd(self) -> int:
        return self._stores.descriptor

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.descriptor

    def get_load_event_fd(self) -> int:
        return self._loads.descriptor

    def get_memory_tags(self) -> Any:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def submit_store_task(self, keys: list[Any], objects: list[Any]) -> int:
        _check_lengths(keys, objects)
        keys, objects, names = list(keys), list(objects), names_of(keys)
        parents, ended = self._parents.of_store(keys, names), threading.Event()

        def store() -> Any:
            try:
                # The node ignores a parent that it does not have yet.
                for event in earlier:
                    event.wait()
                sizes, copied = self._objects.store(keys, names, parents, objects)
            finally:
                ended.set()
                with self._lock:
                    for name in names:
                        self._being_stored.pop(name, None)
            self._account(keys, sizes)
            return L2StoreResult(all(sizes), copied)

        # Tasks start in the order of this lock, so none waits for one that is queued behind it.
        with self._lock:
            earlier = {self._being_stored[name] for name in parents if name in self._being_stored}
            self._being_stored.update(dict.fromkeys(names, ended))
            return self._stores.submit(store, L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(
        self, keys: list[Any], group_layout_descs: Mapping[int, Any]
    ) -> int:
        keys = list(keys)

        def look_up() -> Any:
            names = names_of(keys)
            parents = parents_by_order(keys, names)
            with self._objects.pinning(keys, names, parents, group_layout_descs) as found:
                self._parents.learn(names, parents, found)
                if not self._objects.problem:
                    self._forget(key for key, flag in zip(keys, found, strict=True) if not flag)
                return _bitmap(found)

        return self._lookups.submit(look_up, Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[Any]) -> None:
        self._objects.unpin(keys)

    def submit_load_task(self, keys: list[Any], objects: list[Any]) -> int:
        _check_lengths(keys, objects)
        keys, objects = list(keys), list(objects)

        def load() -> Any:
            names = names_of(keys)
            loaded = self._objects.load(keys, names, parents_by_order(keys, names), objects)
            if any(loaded):
                self._notify_keys_accessed(list(itertools.compress(keys, loaded)))
            return _bitmap(loaded)

        return self._loads.submit(load, Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Any:
        return self._loads.take(task_id)

    def delete(self, keys: list[Any]) -> None:
        """Removes the keys that are not locked, for all servers that share the node."""
        self._forget(self._objects.remove(keys))

    def report_status(self) -> dict[str, Any]:
        problem = "the adapter is closed" if self._closed else self._objects.problem
        return {
            "is_healthy": problem is None,
            "type": type(self).__name__,
            "node": self._node,
            "problem": problem,
            "locked_keys": self._objects.pinned_keys(),
            "bypasses": self._objects.bypasses.counts(),
        }

    def close(self) -> None:
        """Cancels the tasks and gives back all locks. After it, nothing touches L1 any more."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._objects.close()
        for tasks in (self._stores, self._lookups, self._loads):
            tasks.close()

    def _account(self, keys: Sequence[Any], sizes: Sequence[int]) -> None:
        with self._accounting:
            new_keys, new_sizes = [], []
            for key, size in zip(keys, sizes, strict=True):
                if size and key not in self._accounted:
                    self._accounted[key] = size
                    new_keys.append(key)
                    new_sizes.append(size)
            if new_keys:
                self._notify_keys_stored(new_keys, new_sizes)
            if (excess := len(self._accounted) - _ACCOUNTED_KEYS) > 0:
                self._forget(list(itertools.islice(self._accounted, excess)))

    def _forget(self, keys: Iterable[Any]) -> None:
        with self._accounting:
            gone = {key: size for key in keys if (size := self._accounted.pop(key, 0))}
            if gone:
                self._notify_keys_deleted(list(gone), list(gone.values()))
