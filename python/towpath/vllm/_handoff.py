"""What a prefilling engine tells a decoding one, through a request's `kv_transfer_params`."""

from typing import Any

from towpath.vllm._identity import digest
from towpath.vllm._keys import RequestKeys

_BLOCKS, _KEY, _ENGINE = "towpath_blocks", "towpath_key", "towpath_engine"


def parameter(request: Any, name: str) -> Any:
    given = request.kv_transfer_params
    return given.get(name) if isinstance(given, dict) else None


def is_nixls(request: Any) -> bool:
    """Whether NIXL's connector has been told where to fetch the whole prompt."""
    return bool(parameter(request, "do_remote_prefill") and parameter(request, "remote_block_ids"))


class Handoffs:
    def __init__(self, block_size: int, model: str, namespace: str, shapes: object) -> None:
        self._block_size, self._shapes = block_size, digest(shapes)
        self._engine = f"model {model!r}, namespace {namespace}"

    def offer(self, keys: RequestKeys, revision: str, tokens: int) -> dict[str, Any]:
        blocks = tokens // self._block_size
        return {_BLOCKS: blocks, _KEY: self._key(keys, revision, blocks), _ENGINE: self._engine}

    def promised(self, request: Any) -> int:
        """How many tokens are worth waiting for."""
        blocks = parameter(request, _BLOCKS)
        if not isinstance(blocks, int):
            return 0
        return max(blocks, 0) * self._block_size

    def mismatch(self, request: Any, keys: RequestKeys, revision: str) -> str | None:
        """Why the promised blocks will never be found here, if that is so."""
        blocks, theirs = self.promised(request) // self._block_size, parameter(request, _KEY)
        # An engine of the first release sends no key.
        if not blocks or theirs is None:
            return None
        fits = blocks * self._block_size <= request.num_tokens
        if fits and theirs == self._key(keys, revision, blocks):
            return None
        if (engine := parameter(request, _ENGINE)) != self._engine:
            return f". It has {engine!r:.300}, and this one {self._engine!r}"
        return ". It had another prompt, cache_salt or adapter, or its weights were updated"

    def _key(self, keys: RequestKeys, revision: str, blocks: int) -> str:
        (last,) = keys.between(self._block_size, blocks - 1, blocks)
        return digest(last.hex(), revision, self._shapes)
