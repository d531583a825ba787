"""vLLM's real schedulers, KV cache manager and V2 connector hooks, around a model that checks.

The CPU build turns off asynchronous scheduling and the V2 runner, and has no draft models. Here
the "model" writes a hash of the prefix into each position, and before each step it asserts that
every position which the step would read has the hash that belongs there.
"""

import collections
import copy
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.worker_base import WorkerBase

BLOCK, WINDOW, DRAFTS = 16, 40, 2
# Each position has two heads of 16 bytes, and a page has 512.
ATTENTION = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 2, "dtype": torch.float32}
#: For each model, the kinds of its layers.
MODELS = {
    "dense": ["full"],
    "sliding": ["sliding"],
    "sliding and full": ["sliding", "sliding", "full"],
    "two full groups": ["full", "full", "sliding"],
    "two block sizes": ["narrow", "full"],
    "chunked and full": ["chunked", "full"],
    "states": ["state"],
    "states and full": ["state", "state", "full"],
    "all kinds": ["state", "sliding", "full"],
}


def text(seed, count):
    return random.Random(seed).choices(range(10, 250), k=count)


def spec_of(kind, drafts):
    if kind == "state":
        return specs.MambaSpec(
            BLOCK,
            shapes=((120,),),
            dtypes=(torch.float32,),
            page_size_padded=512,
            mamba_cache_mode="align",
            num_speculative_blocks=drafts,
        )
    return {
        "full": specs.FullAttentionSpec(**ATTENTION),
        "sliding": specs.SlidingWindowSpec(**ATTENTION, sliding_window=WINDOW),
        # vLLM doubles this one's block, so that all pages have one size.
        "narrow": specs.SlidingWindowSpec(**ATTENTION | {"head_size": 1}, sliding_window=WINDOW),
        "chunked": specs.ChunkedLocalAttentionSpec(**ATTENTION, attention_chunk_size=4 * BLOCK),
    }[kind]


def hashes(tokens):
    """For each position, of all tokens up to it."""
    step = lambda before, token: (before * 1_000_003 + token) % (2**61 - 1)  # noqa: E731
    return np.array(list(itertools.accumulate(tokens, step)), np.int64) + 1


def continuation(tokens, count):
    """What the model says."""
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(10 + int(hashes(tokens)[-1]) % 200)
    return tokens[len(tokens) - count :]


class Weights(torch.nn.Module):
    def load_weights(self, weights):
        raise NotImplementedError


class Worker(WorkerBase):
    def __init__(self, config, cache_config, layout):
        self.vllm_config, self.groups = config, cache_config.kv_cache_groups
        self.model, self.model_runner, self.requests = Weights(), self, {}
        memory = torch.zeros(cache_config.kv_cache_tensors[0].size, dtype=torch.int8)
        own = {name: group.kv_cache_spec for group in self.groups for name in group.layer_names}
        caches = {}
        for tensor in cache_config.kv_cache_tensors:
            spec = own[tensor.layers[0]]
            views = specs.create_kv_cache_views(
                memory, spec, cache_config.num_blocks, layout, tensor
            )
            caches.update(zip(tensor.layers, views, strict=True))
        #: For each layer, [pages, heads, positions, words].
        self.pages = {name: each.view(torch.int64).numpy() for name, each in caches.items()}
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        kv_transfer_state.ensure_kv_transfer_initialized(config, cache_config)
        self.connector = ActiveKVConnector(config, caches)

    def get_model(self):
        return self.model

    def sleep(self):
        """The connector wraps this and the next."""

    discard = reload_weights = update_weights = finish_weight_update = apply_model = sleep

    def execute_model(self, output):
        added = self.update_requests(output)
        # As the V2 runner does, it clears new pages before the connector's first hook.
        for pages in self.pages.values():
            pages[added] = 0
        if not output.total_num_scheduled_tokens:
            return self.connector.no_forward(output)
        self.connector.pre_forward(output)
        names = list(output.num_scheduled_tokens)
        sampled = [
            self.forward(
                self.requests[name],
                output.num_scheduled_tokens[name],
                len(output.scheduled_spec_decode_tokens.get(name, ())),
            )
            for name in names
        ]
        return ModelRunnerOutput(
            names,
            {name: at for at, name in enumerate(names)},
            sampled,
            kv_connector_output=self.connector.post_forward(output.finished_req_ids),
        )

    def update_requests(self, output):
        added = list(output.new_block_ids_to_zero or ())
        for new in output.scheduled_new_reqs:
            self.requests[new.req_id] = SimpleNamespace(
                tokens=list(new.prefill_token_ids),
                computed=new.num_computed_tokens,
                pages=[list(each) for each in new.block_ids],
                state_at=(new.num_computed_tokens - 1) // BLOCK,
            )
            for group, pages in zip(self.groups, new.block_ids, strict=True):
                added += pages[-(-new.num_computed_tokens // group.kv_cache_spec.block_size) :]
        running = output.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            for own, more in zip(self.requests[name].pages, blocks or (), strict=False):
                added += set(more) - set(own[-DRAFTS:])
                own += more
        return [page for page in added if page]

    def forward(self, request, count, drafts):
        start = request.computed
        is_last = start + count - drafts == len(request.tokens)
        accepted = random.Random(start).randint(0, drafts)
        said = continuation(request.tokens, accepted + 1) if is_last else []
        request.computed = start + count - drafts + accepted
        request.tokens += said
        # Rejected drafts leave wrong keys and values behind.
        values = hashes(request.tokens[: request.computed] + [1] * (drafts - accepted))
        state_at = (start + count - 1) // BLOCK
        for group, table in zip(self.groups, request.pages, strict=True):
            spec, table = group.kv_cache_spec, np.array(table)
            for name in group.layer_names:
                pages, own = self.pages[name], values + int(name.split(".")[1])
                if isinstance(spec, specs.MambaSpec):
                    assert not start or (pages[table[request.state_at]] == own[start - 1]).all()
                    pages[table[state_at]] = own[request.computed - 1]
                    # With drafts, a step can pass a boundary, whose state vLLM then sets aside.
                    boundary = request.computed // BLOCK * BLOCK
                    if drafts and boundary > start and boundary // BLOCK - 1 != state_at:
                        pages[table[boundary // BLOCK - 1]] = own[boundary - 1]
                    continue
                first = max(start - (getattr(spec, "sliding_window", 0) or start + 1) + 1, 0)
                if chunk := getattr(spec, "attention_chunk_size", None):
                    first = start // chunk * chunk
                read, written = np.arange(first, start), np.arange(start, start + count)
                size = spec.block_size
                found = pages[table[read // size], :, read % size]
                assert (found == own[read, None, None]).all(), f"{name} has wrong bytes"
                pages[table[written // size], :, written % size] = own[written, None, None]
        request.state_at = state_at
        return said


class Simulated:
    """An engine. `draft` is "ngram", or "eagle", whose last matched block vLLM drops."""

    def __init__(
        self,
        model,
        store,
        kinds,
        *,
        asynchronous=True,
        draft=None,
        pages=200,
        layout="LBNHC",
        role="kv_both",
        settings=None,
        **flags,
    ):
        defaults = {"max_model_len": 512, "max_num_batched_tokens": 96, "max_num_seqs": 8}
        defaults["skip_tokenizer_init"] = True
        config = EngineArgs(
            str(model),
            enforce_eager=True,
            load_format="dummy",
            block_size=32,
            num_gpu_blocks_override=pages,
            kv_transfer_config=KVTransferConfig(**store.connector(role, **settings or {})),
            speculative_config=draft
            and {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_max": 2},
            **defaults | flags,
        ).create_engine_config()
        if draft:
            config.speculative_config.method = draft
        config.scheduler_config.async_scheduling = asynchronous
        config.cache_config.block_size, config.cache_config.kv_cache_layout = BLOCK, layout
        config.cache_config.mamba_cache_mode = "align" if "state" in kinds else "none"
        layers = {
            f"layers.{at}": spec_of(kind, DRAFTS if draft else 0) for at, kind in enumerate(kinds)
        }
        backend = SimpleNamespace(get_name=lambda: "CHECKING")
        for name in layers:
            layer = SimpleNamespace(get_attn_backend=lambda: backend)
            config.compilation_config.static_forward_context[name] = layer
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                init_distributed_environment(1, 0, f"file://{model}/rendezvous", 0, "gloo")
                initialize_model_parallel()
            (cache_config,) = kv_cache_utils.get_kv_cache_configs(config, [layers], [1 << 30])
            resolved = config.cache_config.get_resolved_kv_cache_layout()
            self.worker = Worker(config, copy.deepcopy(cache_config), resolved)
        config.cache_config.num_gpu_blocks = pages
        cache_config = kv_cache_utils.generate_scheduler_kv_cache_config([cache_config])
        block, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
        self.scheduler = (AsyncScheduler if asynchronous else Scheduler)(
            config, cache_config, StructuredOutputManager(config), block, hashed, log_stats=True
        )
        self.scheduler.use_v2_model_runner = True
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(hashed, sha256)
        self.depth, self.draft = 2 if asynchronous else 1, draft
        self.in_flight, self.numbers = collections.deque(), itertools.count()
        self.counts, self.handoffs = collections.Counter(), {}
        #: For each request, how many tokens it had when it first ran.
        self.cached = {}

    @property
    def loaded(self):
        return sum(count for name, count in self.counts.items() if name.startswith("hit_tokens"))

    def submit(self, tokens, count=1, handoff=None, sampling=(), **options):
        extra = handoff and {"kv_transfer_params": handoff}
        sampling = SamplingParams(
            max_tokens=count, ignore_eos=True, extra_args=extra, **dict(sampling)
        )
        name = str(next(self.numbers))
        request = Request(name, list(tokens), sampling, None, block_hasher=self.hasher, **options)
        self.scheduler.add_request(request)
        return request

    def step(self):
        """As vLLM's engine core does, it schedules a step before it has the last one's output."""
        if has_work := self.scheduler.has_requests():
            output = self.scheduler.schedule()
            for new in output.scheduled_new_reqs:
                self.cached.setdefault(new.req_id, new.num_computed_tokens)
            self.in_flight.append((output, self.worker.execute_model(output)))
        if len(self.in_flight) < (self.depth if has_work else 1):
            return
        output, result = self.in_flight.popleft()
        for outputs in self.scheduler.update_from_output(output, result).values():
            self.handoffs.update({e.request_id: e.kv_transfer_params for e in outputs.outputs})
            if stats := outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.counts.update(stats["counts"])
        if self.draft and self.depth == 1:
            names = [each.request_id for each in self.scheduler.running]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, [[1] * DRAFTS] * len(names)))
        if not output.total_num_scheduled_tokens:
            time.sleep(0.001)

    def run(self):
        deadline = time.monotonic() + 30
        while self.scheduler.has_requests() or self.in_flight:
            assert time.monotonic() < deadline, self.describe()
            self.step()

    def drain(self):
        self.run()
        assert self.scheduler.kv_cache_manager.usage == 0

    def describe(self):
        free = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return f"{free} pages are free; " + ", ".join(
            f"{name} is {each.status.name} at {each.num_computed_tokens} of {each.num_tokens}"
            for name, each in self.scheduler.requests.items()
        )

    def forget(self):
        """Waits for the saves, and leaves only what the node has."""
        self.worker.connector.kv_connector._worker.end_saves()
        assert self.scheduler.reset_prefix_cache()
        for pages in self.worker.pages.values():
            pages[:] = 0

    def __call__(self, tokens, count=1, forget=True, **options):
        """Returns how many tokens were not computed."""
        if forget:
            self.forget()
        request = self.submit(tokens, count, **options)
        self.drain()
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        assert list(request.output_token_ids) == continuation(tokens, count)
        self.handoff = self.handoffs[request.request_id]
        return self.cached[request.request_id]

    def close(self):
        self.worker.connector.kv_connector.shutdown()
        self.scheduler.shutdown()
