"""What a model's name stands for. LMCache's own keys have only the name, which is often a path."""

import logging
import sys

from towpath._block_bypasses import Bypass
from towpath._callers import callers_local
from towpath._checkpoint_files import NAME_THEM, file_versions, files_digest, hub_commit

# The model of LMCache's own stand-in for an engine, which has no weights.
_STAND_IN = "test-model"

_log = logging.getLogger("towpath")


def _is_path(name: str) -> bool:
    """Whether it is a path or a URL that cannot be the hub's ORG/NAME."""
    return name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1


class _Model:
    def __init__(self) -> None:
        self._scope: list[object] = []
        self._unknown: tuple[str, str] | None = None

    def scope(self) -> list[object]:
        """What keys need besides LMCache's own. Raises `Bypass` if that is not known."""
        if self._unknown:
            raise Bypass(*self._unknown)
        return self._scope

    def _read_files(self, name: str) -> None:
        try:
            if files := files_digest(name) or hub_commit(name):
                self._scope = [files]
            else:
                _log.warning(
                    "LMCache tells Towpath only the name %r, not the weights or the engine's "
                    "settings. %s",
                    name,
                    NAME_THEM,
                )
        except Bypass as bypass:
            self._unknown = bypass.reason, bypass.why


class ServedModel(_Model):
    """A model of the multiprocess server, which outlives its engines and sees none of them."""

    def __init__(self, name: str, has_revision: bool, in_server: bool) -> None:
        super().__init__()
        self._name = name
        self._files = None if has_revision else self._files_now()
        if has_revision:
            return
        # A program that opens the adapter by hand vouches for a name, but a path names nothing.
        is_of_an_engine = in_server and name != _STAND_IN
        if not self._files and (is_of_an_engine or _is_path(name)):
            self._unknown = (
                "unknown_weights",
                f"LMCache's server has no model at {name!r}, so it cannot tell which weights an "
                f"engine has. {NAME_THEM} Or let the server see the model's folder or the hub's "
                "cache, and restart it.",
            )
        else:
            self._read_files(name)

    def check_files(self) -> None:
        """Call it for each lookup, which comes before an engine's loads and stores."""
        if self._files and not self._unknown and self._files_now() != self._files:
            self._unknown = (
                "updated_weights",
                f"the files of {self._name!r} have changed, so its engines may have either the old "
                "or the new weights. Restart them, and then LMCache's server.",
            )

    def _files_now(self) -> object:
        return file_versions(self._name) or hub_commit(self._name)


class EngineModel(_Model):
    """The model of the engine that LMCache runs in. Make it while the engine sets LMCache up."""

    def __init__(self, name: str, has_revision: bool) -> None:
        super().__init__()
        holder = "vllm" in sys.modules and callers_local(
            "self", lambda caller: "_vllm_config" in getattr(caller, "__dict__", ())
        )
        if holder:
            from towpath.vllm._under_lmcache import lmcache_scope

            try:
                self._scope = lmcache_scope(holder._vllm_config, has_revision, self._on_update)
            except Bypass as bypass:
                self._unknown = bypass.reason, bypass.why
        elif not has_revision and "sglang" in sys.modules:
            self._unknown = (
                "unknown_weights",
                f"under SGLang, LMCache tells Towpath only the name {name!r}. Give Towpath a "
                '"revision" that changes with the weights, quantisation and overrides, or use its '
                "HiCache backend, which knows them.",
            )
        elif not has_revision:
            self._read_files(name)

    def _on_update(self, *_: object, **__: object) -> None:
        self._unknown = (
            "updated_weights",
            "vLLM's weights were updated, and LMCache's keys do not say which ones a chunk is of. "
            "Restart the engine, or use TowpathConnector, which follows such updates.",
        )
