"""Follows updates of SGLang's weights, of which it tells a storage backend nothing.

New weights have a name if they were read from files, or if `weight_version` changed with them.
Until they have one, and until the radix tree has dropped what the old ones computed, the cache is
bypassed.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_model, get_server_args, get_serving

from towpath._block_bypasses import Bypass
from towpath._callers import wrap_before
from towpath._checkpoint_files import checkpoint_version, file_versions

_PUSHES = ("update_weights_from_tensor", "update_weights_from_ipc", "load_weights_from_distributed")


class Updates:
    """One process's. It outlasts a backend, which can be detached and attached again."""

    def __init__(self, server_args: Any) -> None:
        self.server_args = server_args
        #: Keeps an update from beginning between `check` and the reading of the weights' names.
        self.lock = threading.Lock()
        #: The version of the files that were last loaded in place.
        self.reloaded: str | None = None
        self._is_loading = self._in_session = False
        #: The `weight_version` of the weights that the last push replaced.
        self._outdated: list[str] = []
        self._tree: Any = None
        self._is_tree_stale = False

    def check(self) -> None:
        """Raises `Bypass` unless the weights have a name, and all cached pages are theirs."""
        if self._is_loading or self._in_session:
            raise Bypass("updating_weights", "SGLang is in the middle of an update of its weights")
        if get_serving().weight_version in self._outdated:
            raise Bypass(
                "updated_weights",
                "SGLang's weights were updated, or an update failed, and weight_version is still "
                f"{self._outdated[0]!r}. Give each update a new weight_version.",
            )
        if self._is_tree_stale:
            raise Bypass(
                "stale_prefix",
                "SGLang's own cache has pages from before an update of the weights. Call "
                "/flush_cache, or update with flush_cache set.",
            )

    def follow(self, tree: Any) -> None:
        if tree is not self._tree:
            self._tree = tree
            # A reset also waits for the stores of the old pages, so it must end first.
            _around(tree, "reset", self._reset)

    def push(self, load: Callable[[], Any], _arguments: dict[str, Any]) -> Any:
        with self._loading():
            # A session's first bucket may already bring the new version.
            if not self._in_session:
                self._outdate()
            return load()

    def begin_session(self, *_: Any, **__: Any) -> None:
        with self._loading():
            self._in_session = True
            self._outdate()

    def end_session(self, end: Callable[[], Any], _arguments: dict[str, Any]) -> Any:
        with self._loading():
            problem = end()
            self._in_session = False
            if problem is not None:
                self._outdate()
            return problem

    def reload(self, load: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        # With a filter, SGLang only restores experts that a failed rank had.
        if arguments.get("weight_name_filter"):
            return load()
        path, version = arguments["model_path"], None
        with self._loading():
            before = file_versions(path)
            try:
                outcome = load()
                with contextlib.suppress(Bypass):
                    now = checkpoint_version(path, get_model().revision, get_model().download_dir)
                    version = now if outcome[0] and file_versions(path) == before else None
                return outcome
            finally:
                self.reloaded = version or self.reloaded
                # After a push, the current version stands for other weights than any files hold.
                if version is None or self._outdated:
                    self._outdate()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        with self.lock:
            self._is_loading = True
        try:
            yield
        finally:
            self._is_tree_stale = self._is_tree_stale or self._tree_has_pages()
            self._is_loading = False

    def _outdate(self) -> None:
        self._outdated = [get_serving().weight_version]

    def _tree_has_pages(self) -> bool:
        if self._tree is None:
            return False
        host = self._tree.cache_controller.storage_host_pool
        slots = getattr(host, "logical_size", host.size)
        return any(self._tree.total_size()) or bool(host.available_size() < slots)

    def _reset(self, reset: Callable[[], Any], _arguments: dict[str, Any]) -> None:
        reset()
        self._is_tree_stale = False


_current = Updates(None)


def updates() -> Updates:
    global _current
    if _current.server_args is not get_server_args():
        _current = Updates(get_server_args())
    return _current


def watch_updates() -> None:
    """Wraps the methods of the model runners' updater, through which every kind of update goes."""
    for method in _PUSHES:
        _around(WeightUpdater, method, lambda *call: updates().push(*call))
    _around(WeightUpdater, "update_weights_from_disk", lambda *call: updates().reload(*call))
    _around(WeightUpdater, "end_weight_update", lambda *call: updates().end_session(*call))
    wrap_before(WeightUpdater, "begin_weight_update", lambda *_: updates().begin_session())


def _around(owner: Any, method: str, action: Callable[..., Any]) -> None:
    """`action` gets a function that makes the call, and the call's arguments by name."""
    original = getattr(owner, method)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        named = signature.bind(*arguments, **options).arguments
        return action(lambda: original(*arguments, **options), named)

    setattr(owner, method, wrapped)
