"""The connector's half in the scheduler, which decides what to load and to save."""

import functools
import time
from dataclasses import dataclass
from typing import Any

from towpath import _arguments, _native
from towpath._errors import Error
from towpath._kv_cache import KVCache
from towpath.vllm._keys import (
    KeyChain,
    adapter_digest,
    digest,
    engine_identity,
    has_stable_media_ids,
)
from towpath.vllm._link import Link, log
from towpath.vllm._messages import Handshake, Order, Stamp, Step, Weights
from towpath.vllm._settings import Settings, starting_revision

# A near node answers within this, which saves the request a step.
_PROMPT_ANSWER_SECONDS = 0.002
# The second takes what is left after a block was evicted or damaged.
_LOAD_ATTEMPTS = 2
_MAX_SALT_BYTES = 1024
_HANDED_OFF = "towpath_blocks"


class _Index(KVCache):
    def start_lookup(
        self, keys: list[bytes], salt: str | None, revision: str, timeout: float
    ) -> _native.Call:
        self.set_revision(revision)
        made = self._native.engine_keys(keys, None, _arguments.raw("salt", salt), [])
        return self._native.lookup(made, timeout)


@dataclass
class _Stay:
    """A request, from when it waits for pages until it ends or is preempted."""

    request: Any
    keys: KeyChain
    salt: str | None
    revision: str
    stamp: Stamp
    adapter: tuple[int, str] | None
    preemptions: int
    handoff_deadline: float
    #: The leading blocks that vLLM has or is loading, and the lookup of those after them.
    local: int = 0
    lookup: _native.Call | None = None
    loads: int = 0
    #: The leading blocks that have been dealt with, or None if no more may be saved.
    saved: int | None = 0

    def order(self, first: int, pages: list[int]) -> Order:
        # A sliding window has page 0, which holds nothing, for the blocks that it has left behind.
        kept = max((at + 1 for at, page in enumerate(pages) if page == 0), default=0)
        first, pages = first + kept, pages[kept:]
        return Order(
            self.request.request_id,
            self.keys.between(first, first + len(pages)),
            self.keys.between(first - 1, first)[0] if first else None,
            pages,
            self.salt,
            self.revision,
            self.stamp,
            self.adapter,
        )


class Scheduler:
    def __init__(
        self,
        config: Any,
        settings: Settings,
        cache_config: Any,
        manager: Any,
        handshakes: list[Handshake],
    ) -> None:
        self._config, self._settings, self._manager = config, settings, manager
        self._role = config.kv_transfer_config
        self._block_size = cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        # Then vLLM may clear a reused page before it tells the connector.
        self._zeroes_pages = cache_config.needs_kv_cache_zeroing
        self._identity = engine_identity(config, settings.model, handshakes[0].page_format)
        self._starting_revision = starting_revision(config, settings)
        self._weights = functools.reduce(Weights.aggregate, (each.weights for each in handshakes))
        self._prefix_cache = manager.block_pool.cached_block_hash_to_block
        self._step = Step()
        self._stays: dict[str, _Stay] = {}
        #: What each full page was computed as. vLLM's prefix cache can outlive an update of the
        #: weights or of an adapter, and what is computed on top of such a page must not be saved.
        self._contents: dict[int, tuple[bytes, Stamp]] = {}
        options = settings.cache_options(handshakes[0].geometry)
        self._link = Link(lambda: _Index(settings.node, **options), settings.lookup_timeout)

    def matched_tokens(self, request: Any, local_tokens: int) -> int | None:
        """How many more tokens can be loaded, or None until that is known."""
        self._notice_reset()
        if self._weights.resets != self._step.resets:
            return None
        stay = self._stay_of(request)
        if stay is None:
            return 0
        if stay.local != local_tokens // self._block_size:
            stay.local, stay.lookup = local_tokens // self._block_size, None
        # At least one token must be computed, to have something to sample from.
        end = (request.num_tokens - 1) // self._block_size
        index = self._link.cache
        wanted = self._role.is_kv_consumer and not request.skip_reading_prefix_cache
        if index is None or not wanted or end <= stay.local or stay.loads >= _LOAD_ATTEMPTS:
            return 0
        try:
            if stay.lookup is None:
                keys, timeout = stay.keys.between(stay.local, end), self._settings.lookup_timeout
                stay.lookup = index.start_lookup(keys, stay.salt, stay.revision, timeout)
                stay.lookup.wait(True, _PROMPT_ANSWER_SECONDS)
            if not stay.lookup.reached(True):
                return None
            found = stay.lookup.count()
        except Error as problem:
            stay.lookup = None
            self._link.on_failure(problem)
            return 0
        if self._awaits_handoff(stay, stay.local + found, end):
            stay.lookup = None
            return None
        return int(found * self._block_size)

    def on_allocated(self, request: Any, pages: list[int], external_tokens: int) -> None:
        stay = self._stays.get(request.request_id)
        self._step.reused.update(pages[stay.local :] if stay else pages)
        if stay is None:
            return
        stay.lookup = None
        if external_tokens:
            end = stay.local + external_tokens // self._block_size
            self._step.loads.append(self._fill(stay, stay.local, pages[stay.local : end]))
            stay.local, stay.loads = end, stay.loads + 1

    def take_step(self, output: Any) -> Step:
        self._notice_reset()
        running = output.scheduled_cached_reqs
        for request_id, added in zip(running.req_ids, running.new_block_ids, strict=True):
            if added and request_id not in running.resumed_req_ids:
                self._step.reused.update(added[0])
        for request_id, tokens in output.num_scheduled_tokens.items():
            if self._role.is_kv_producer and (stay := self._stays.get(request_id)):
                self._plan_save(stay, tokens)
        step, self._step = self._step, Step(resets=self._step.resets)
        return step

    def on_weights(self, weights: Weights) -> None:
        self._weights = weights

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """What a decoding engine needs to know of a request that was prefilled for it."""
        stay = self._stays.pop(request.request_id, None)
        if not (stay and stay.saved and self._link.cache and _asks(request, "do_remote_decode")):
            return None
        return {"do_remote_prefill": True, "do_remote_decode": False, _HANDED_OFF: stay.saved}

    def close(self) -> None:
        self._link.close()

    def _notice_reset(self) -> None:
        """A reset follows any update of the weights, but reaches connectors only on request."""
        if self._prefix_cache is not self._manager.block_pool.cached_block_hash_to_block:
            self._prefix_cache = self._manager.block_pool.cached_block_hash_to_block
            self._step.resets += 1

    def _revision(self) -> str:
        fingerprints = self._weights.fingerprints
        if self._starting_revision and not any(fingerprints.values()):
            return self._starting_revision
        return digest(self._starting_revision, fingerprints)

    def _stay_of(self, request: Any) -> _Stay | None:
        """For a request that has no pages. None if it must bypass the cache."""
        stay = self._stays.pop(request.request_id, None)
        if (
            stay is None
            or stay.preemptions != request.num_preemptions
            or stay.stamp != self._weights.stamp(stay.adapter)
        ):
            stay = self._begin(request)
        if stay is not None:
            self._stays[request.request_id] = stay
        return stay

    def _begin(self, request: Any) -> _Stay | None:
        # Streamed input rewrites a request's tokens.
        if request.resumable or (request.mm_features and not has_stable_media_ids(self._config)):
            return None
        adapter = None
        if lora := request.lora_request:
            if (files := adapter_digest(self._config, lora)) is None:
                return None
            adapter = (lora.lora_int_id, files)
        salt = request.cache_salt or None
        root = digest(self._identity, salt, adapter and adapter[1])
        return _Stay(
            request,
            KeyChain(request, self._block_size, root),
            salt if len(_arguments.raw("salt", salt)) <= _MAX_SALT_BYTES else digest(salt),
            self._revision(),
            self._weights.stamp(adapter),
            adapter,
            request.num_preemptions,
            time.monotonic() + self._settings.lookup_timeout,
        )

    @staticmethod
    def _awaits_handoff(stay: _Stay, found: int, end: int) -> bool:
        """A prefilling engine answers while its last blocks are still on their way."""
        promised = _asks(stay.request, _HANDED_OFF)
        return (
            isinstance(promised, int)
            and found < min(promised, end)
            and not (stay.loads or stay.preemptions)
            and time.monotonic() < stay.handoff_deadline
        )

    def _plan_save(self, stay: _Stay, scheduled_tokens: int) -> None:
        request = stay.request
        computed = request.num_computed_tokens + scheduled_tokens
        # Tokens beyond num_tokens are drafts, or not yet sampled.
        end = min(computed, request.num_tokens) // self._block_size
        if stay.saved is None or end <= stay.saved:
            return
        pages = self._manager.get_block_ids(request.request_id)[0]
        if stay.saved == 0 and not self._is_current(stay, pages[: stay.local]):
            log.warning_once(
                "vLLM's prefix cache has blocks that may be of other weights or adapters. Requests "
                "that use them are not saved to Towpath; reset the prefix cache after an update."
            )
            stay.saved = None
            return
        order = self._fill(stay, stay.saved, pages[stay.saved : end])
        stay.saved = end
        if order.keys:
            self._step.saves.append(order)
        # A proxy that passes nothing on can only rely on the blocks being there with the answer.
        silent_handoff = not self._role.is_kv_consumer and not _asks(request, "do_remote_decode")
        ends_prompt = end == request.num_prompt_tokens // self._block_size
        if self._zeroes_pages or (silent_handoff and ends_prompt):
            self._step.waits_for_saves = True

    def _fill(self, stay: _Stay, first: int, pages: list[int]) -> Order:
        order = stay.order(first, pages)
        for page, key in zip(order.pages, order.keys, strict=True):
            self._contents[page] = (key, stay.stamp)
        return order

    def _is_current(self, stay: _Stay, leading_pages: list[int]) -> bool:
        found = stay.order(0, leading_pages)
        return all(
            self._contents.get(page) == (key, stay.stamp)
            for page, key in zip(found.pages, found.keys, strict=True)
        )


def _asks(request: Any, name: str) -> Any:
    given = request.kv_transfer_params
    return given.get(name) if isinstance(given, dict) else None
