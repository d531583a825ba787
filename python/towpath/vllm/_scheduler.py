"""The connector's half in the scheduler, which follows requests and decides what to load."""

import contextlib
import itertools
import time
from typing import Any

from towpath import _arguments
from towpath._block_bypasses import Bypass
from towpath._errors import Error
from towpath.vllm import _keys
from towpath.vllm._admission import Admission
from towpath.vllm._client import Client
from towpath.vllm._departures import draft_version
from towpath.vllm._event_feed import EventFeed
from towpath.vllm._finder import Finder
from towpath.vllm._groups import Groups
from towpath.vllm._handoff import Handoffs, is_nixls, parameter
from towpath.vllm._identity import digest
from towpath.vllm._link import Link
from towpath.vllm._messages import Layout, Order, Report, Scope, Step, Weights
from towpath.vllm._runs import Planner
from towpath.vllm._saver import Saver
from towpath.vllm._settings import Settings, starting_revision
from towpath.vllm._stats import Recorder, Stats
from towpath.vllm._stays import Stay
from towpath.vllm._stops import Stops
from towpath.vllm._user_calls import watch_user_calls

# How many of the requests at the head of vLLM's queue are looked up before their turn.
_LOOKAHEAD = 16
# The second takes what is left after a block was evicted or damaged.
_LOAD_ATTEMPTS = 2
_MAX_SALT_BYTES = 1024


class Scheduler:
    # These follow from the workers' first report.
    _weights: Weights
    _identity: str
    _link: Link
    _finder: Finder
    _handoffs: Handoffs

    def __init__(
        self, config: Any, settings: Settings, groups: Groups, manager: Any, *, is_alone: bool
    ) -> None:
        """`is_alone` says that there is no `MultiConnector`."""
        self._config, self._settings, self._groups = config, settings, groups
        self._manager, self._role = manager, config.kv_transfer_config
        self._is_alone = is_alone
        self._interval = manager.kv_cache_config.prefix_cache_retention_interval
        self._starting_revision = starting_revision(config, settings)
        self._prefix_cache = manager.block_pool.cached_block_hash_to_block
        self._stats = Recorder("scheduler")
        self._saver = Saver(config, groups, manager, self._stats)
        self._events = EventFeed.if_wanted(config, settings, groups, manager, self._stats)
        self._stops = Stops(config)
        self._has_layout = False
        self._ranks_away: set[int] = set()
        self._step = Step()
        self._stays: dict[str, Stay] = {}
        self._waiting: dict[str, Any] = {}
        self._running: set[str] = set()
        self._admission = Admission(config, groups, manager.kv_cache_config.num_blocks)
        self._unknown: str | None = None
        # The files are read now, which is as soon after the workers read them as can be.
        try:
            self._media = _keys.media_identity(config, is_named=bool(self._starting_revision))
            self._draft = None if settings.revision else draft_version(config)
        except Bypass as bypass:
            self._media, self._draft, self._unknown = "", None, bypass.why
        watch_user_calls(self._on_user_call)

    def on_new_request(self, request: Any) -> None:
        self._waiting[request.request_id] = request
        if len(self._waiting) <= _LOOKAHEAD:
            self._look_ahead([request])

    def matched_tokens(self, request: Any, local_tokens: int) -> int | None:
        """How many more tokens can be loaded, or None until that is known."""
        self._step.is_awake = True
        if not self._knows_weights():
            return None
        stay = self._stay_of(request)
        stay.local = local_tokens
        if stay.allocations:
            self._admission.on_failed_load(request.request_id)
        self._saver.ask_for_prompts_state(request, local_tokens)
        if stay.bypass:
            why = f": {self._why_unknown()}" if stay.bypass == "unknown_model" else ""
            stay.count_bypass(self._stats, stay.bypass, why)
        if not self._may_load(stay):
            return 0
        match = self._finder.match(stay, is_idle=not self._running)
        if match is None:
            return None
        if self._link.client is None or self._ranks_away:
            stay.count_bypass(self._stats, "node_away")
            return 0
        if self._awaits_handoff(stay, match.hit):
            stay.answer = None
            return None
        if match.shared > match.hit:
            stay.planner.junctions.add(match.shared)
            if self._groups.states and self._role.is_kv_producer:
                # vLLM ends a step there, which leaves a state for the next request that does so.
                request.shared_prefix_boundary = match.shared
        if match.hit == stay.local or self._admission.must_compute(request):
            return 0
        return None if self._admission.must_wait(request, match.hit) else match.hit - stay.local

    def on_allocated(self, request: Any, pages: Any, external_tokens: int) -> None:
        stay = self._stays[request.request_id]
        self._waiting.pop(request.request_id, None)
        self._admission.forget(request.request_id)
        self._step.reused |= self._saver.stamps.stamp(pages, stay.stamp, stay.local)
        stay.allocations += 1
        if stay.answer and not stay.loads:
            self._stats.count("lookup_tokens", amount=request.num_tokens - stay.local)
        if external_tokens and stay.answer:
            hit = stay.local + external_tokens
            runs = stay.planner.load(pages, stay.local, hit)
            order = Order(request.request_id, stay.scope, runs, stay.answer.is_legacy)
            self._step.loads.append(order)
            self._admission.on_load(request, hit)
            stay.tiers = stay.answer.tiers(stay.local, hit)
            stay.local, stay.loads = hit, stay.loads + 1
        stay.asking = stay.answer = None

    def hit_tiers(self, request: Any) -> dict[str, int]:
        return self._stays[request.request_id].tiers

    def take_step(self, output: Any) -> Step:
        self._notice_reset()
        self._admission.on_step(not output.num_scheduled_tokens)
        self._step.is_awake |= bool(output.num_scheduled_tokens)
        self._running -= output.preempted_req_ids or set()
        self._running.update(output.num_scheduled_tokens)
        self._saver.plan(output, self._stays, self._step)
        if self._events:
            for request_id in output.num_scheduled_tokens:
                self._events.on_scheduled(self._stays[request_id])
        self._look_ahead(list(itertools.islice(self._waiting.values(), _LOOKAHEAD)))
        step, self._step = (
            self._step,
            Step(resets=self._step.resets, user_calls=self._step.user_calls),
        )
        step.idle, step.wants_layout = not self._running, not self._has_layout
        if self._has_layout:
            self._finder.on_step()
        return step

    def on_output(self, output: Any) -> None:
        if isinstance(report := output.kv_connector_worker_meta, Report):
            self._on_report(report)
        # The step may be about to publish a reset of vLLM's cache that came after it began.
        self._notice_reset()
        for request_id in output.finished_recving or ():
            if (stay := self._stays.get(request_id)) is None or not stay.tiers:
                continue
            if request_id in output.failed_recving:
                self._admission.on_failed_load(request_id)
                self._stats.count("failed_loads")
            else:
                for tier, tokens in stay.tiers.items():
                    self._stats.count("hit_tokens", tier, tokens)
            stay.tiers = {}

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """What a decoding engine needs to know of a request that was prefilled for it."""
        self._waiting.pop(request.request_id, None)
        self._running.discard(request.request_id)
        self._admission.forget(request.request_id)
        stay = self._stays.pop(request.request_id, None)
        if stay is None:
            return None
        if not parameter(request, "do_remote_decode"):
            self._note_stop(stay)
            return None
        tokens = min(stay.planner.servable, self._groups.floor(request.num_prompt_tokens))
        if tokens <= 0 or self._ranks_away:
            return None
        offer = self._handoffs.offer(stay.keys, stay.scope.revision, tokens)
        # A MultiConnector ends the engine if two of its children return the same key.
        if self._is_alone:
            offer |= {"do_remote_prefill": True, "do_remote_decode": False}
        return offer

    def on_connector_reset(self) -> None:
        self._stats.warn_once(
            "A reset of vLLM's caches removes nothing from Towpath",
            f"keys cover the weights, so none is stale; towpath purge --model "
            f"{self._settings.model!r} removes the blocks",
        )

    def take_stats(self) -> Stats | None:
        if not self._has_layout or self._link.is_opening:
            return None
        return self._stats.take(self._link.client is not None)

    def close(self) -> None:
        self._stays.clear()
        if self._events:
            self._events.stop()
        if self._has_layout:
            self._link.close()
        if self._events:
            self._events.join()

    def _note_stop(self, stay: Stay) -> None:
        request, client = stay.request, self._link.client
        if client is None or stay.bypass or not (stay.scheduled and request.sampling_params):
            return
        group = (self._groups.trunk or self._groups.all)[0]
        tokens = self._groups.floor(min(stay.scheduled, request.num_tokens))
        if own := stay.keys.between(group.block_size, 0, tokens // group.block_size):
            # It is only a hint, which must not end the engine.
            with contextlib.suppress(Error):
                keys = client.keys(stay.scope, self._groups.number(group.index), own)
                client.cache.note_stop(keys, self._stops.reason(request).value)

    def _on_report(self, report: Report) -> None:
        if report.weights:
            self._weights = report.weights
        if report.layout and not self._has_layout:
            self._start(report.layout)
        if report.weights:
            self._tell_events_of_weights()
        self._step.experts_changed |= report.experts_changed
        for rank, connected in report.connected.items():
            (self._ranks_away.discard if connected else self._ranks_away.add)(rank)
        for request_id, tokens in report.shortfalls.items():
            if stay := self._stays.get(request_id):
                stay.limit = tokens if stay.limit is None else min(stay.limit, tokens)

    def _start(self, layout: Layout) -> None:
        settings, timeout = self._settings, self._settings.lookup_timeout
        self._identity = _keys.engine_identity(self._config, settings.model, layout.page_format)
        if self._draft:
            self._identity = digest(self._identity, self._draft)
        self._link = Link(lambda: Client(settings, layout), timeout, self._stats)
        self._link.open_in_background()
        self._finder = Finder(self._link, self._groups, layout, timeout, self._stats)
        shapes = layout.layers, layout.block_tokens, layout.ranks
        self._handoffs = Handoffs(self._groups.alignment, settings.model, layout.namespace, shapes)
        self._has_layout = True
        if self._events:
            self._events.start(self._link)

    def _notice_reset(self) -> None:
        """A reset follows any update of the weights, but reaches connectors only on request."""
        if self._prefix_cache is not self._manager.block_pool.cached_block_hash_to_block:
            self._prefix_cache = self._manager.block_pool.cached_block_hash_to_block
            self._step.resets += 1
            self._tell_events_of_weights()

    def _on_user_call(self, _method: str) -> None:
        self._step.user_calls += 1
        self._tell_events_of_weights()

    def _tell_events_of_weights(self) -> None:
        if self._events:
            is_known = self._knows_weights() and not self._why_unknown()
            self._events.revision = self._revision() if is_known else None

    def _revision(self) -> str:
        return _keys.revision_of(self._starting_revision, self._weights.fingerprints)

    def _knows_weights(self) -> bool:
        self._notice_reset()
        return self._has_layout and self._weights.seen == (self._step.resets, self._step.user_calls)

    def _why_unknown(self) -> str | None:
        return self._unknown or self._weights.unknown

    def _look_ahead(self, requests: list[Any]) -> None:
        for request in requests if requests and self._knows_weights() else ():
            if self._may_load(stay := self._stay_of(request)):
                self._finder.look_ahead(stay)

    def _may_load(self, stay: Stay) -> bool:
        return (
            self._role.is_kv_consumer
            and not (stay.bypass or stay.request.skip_reading_prefix_cache)
            # A MultiConnector takes its first child's hit, even if the next has a longer one.
            and (self._is_alone or not is_nixls(stay.request))
            and stay.loads < _LOAD_ATTEMPTS
            and self._finder.limit(stay) > stay.local
        )

    def _stay_of(self, request: Any) -> Stay:
        """For a request that has no pages."""
        stay = self._stays.get(request.request_id)
        if (
            stay is None
            or stay.preemptions != request.num_preemptions
            or stay.scope.stamp != self._weights.stamp(stay.scope.stamp[1])
        ):
            stay = self._stays[request.request_id] = self._begin(request)
        return stay

    def _begin(self, request: Any) -> Stay:
        lora, salt = request.lora_request, request.cache_salt or None
        files = lora and _keys.adapter_digest(self._config, lora)
        media = _keys.media_names(self._config, request)
        bypass = None
        if self._why_unknown():
            bypass = "unknown_model"
        elif request.resumable:
            bypass = "streamed_input"
        elif media is None:
            bypass = "unnamed_media"
        elif lora and files is None:
            bypass = "unreadable_adapter"
        scope = Scope(
            salt if len(_arguments.raw("salt", salt)) <= _MAX_SALT_BYTES else digest(salt),
            self._revision(),
            self._weights.stamp(lora.lora_int_id if lora else 0),
            (lora.lora_int_id, files) if files else None,
        )
        names = [name + self._media for name in media or ()]
        keys = _keys.RequestKeys(request, digest(self._identity, salt, files), names)
        planner = Planner(self._groups, keys, self._interval)
        return Stay(request, request.num_preemptions, scope, keys, planner, bypass, scope.stamp)

    def _awaits_handoff(self, stay: Stay, hit: int) -> bool:
        """A prefilling engine answers while its last blocks are still on their way."""
        promised = min(self._handoffs.promised(stay.request), self._finder.limit(stay))
        if hit >= promised or stay.loads or stay.preemptions:
            return False
        if stay.handoff_deadline is None:
            if why := self._handoffs.mismatch(stay.request, stay.keys, stay.scope.revision):
                stay.count_bypass(self._stats, "handoff_mismatch", why)
                return False
            stay.handoff_deadline = time.monotonic() + self._settings.lookup_timeout
        if time.monotonic() < stay.handoff_deadline:
            return True
        stay.count_bypass(self._stats, "handoff_late")
        return False
