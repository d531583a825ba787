import logging
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.page_interleave import PageInterleaveHostPool
from sglang.srt.runtime_context import get_serving

from towpath._block_bypasses import Bypasses
from towpath._block_store import DEFAULT_NODE, OPTIONS
from towpath._errors import Error, InvalidArgument, Unsupported
from towpath.sglang._pages import Pages
from towpath.sglang._parents import pass_prefix_keys_to
from towpath.sglang._updates import watch_updates
from towpath.sglang._weights import Weights

_SGLANGS_OPTIONS = ("backend_name", "module_path", "class_name", "interface_v1")

_log = logging.getLogger("towpath")


def _leading(count: int, total: int) -> list[bool]:
    return [at < count for at in range(total)]


def _parent(extra_info: Any) -> str | None:
    before = getattr(extra_info, "prefix_keys", None)
    return before[-1] if before else None


class TowpathStorage(HiCacheStorage):
    """Keeps SGLang's pages in a Towpath node. While that is away, every page is a miss."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _arguments: Any = None) -> None:
        self._config = storage_config
        self._options = dict(storage_config.extra_config or {})
        if self._options.get("node", DEFAULT_NODE) is None:
            raise InvalidArgument('node must be "HOST:PORT" or a list of those')
        # SGLang has taken its other options out by now. A later one may not, so this only warns.
        ignored = [name for name in self._options if name not in OPTIONS + _SGLANGS_OPTIONS]
        ignored += ["tp_lcm_size"] if storage_config.should_split_heads else []
        if ignored:
            _log.warning(
                "Towpath ignores %s in hicache_storage_backend_extra_config; its options are %s",
                ", ".join(map(repr, ignored)),
                ", ".join(OPTIONS),
            )
        self._weights = Weights(has_revision=bool(self._options.get("revision")))
        self._bypasses = Bypasses()
        self._model = get_serving().served_model_name or storage_config.model_name
        self._pools: dict[str, Pages] = {}
        self._warned_of_parents = False
        # SGLang's other calls carry no parent, so it is always told to use those of interface_v1.
        # The user's own setting still decides how pages are copied, and so their keys.
        storage_config.extra_config = self._options | {"interface_v1": 1}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._register(PoolName.KV, mem_pool_host, bool(self._options.get("interface_v1")))

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name not in self._pools or self._pools[host_pool_name].pool is not host_pool:
            self._register(host_pool_name, host_pool, True)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return self._pools[PoolName.KV].blocks.lookup(keys)

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        found = keys[: self.batch_exists(keys)]
        hits = {PoolName.KV: len(found)}
        restorable = set(range(1, len(found) + 1))
        for transfer in pool_transfers or []:
            ends = self._restorable_ends(found, transfer)
            hits[transfer.name] = max(ends, default=0)
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:
                restorable.intersection_update(ends)
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return _leading(self._pools[PoolName.KV].load(keys, host_indices), len(keys))

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        if getattr(extra_info, "prefix_keys", None) is None and not self._warned_of_parents:
            self._warned_of_parents = True
            _log.warning(
                "SGLang stores pages without their prefix keys, as its decode offload does, so "
                "Towpath may evict the start of a prefix before its end"
            )
        count = self._pools[PoolName.KV].store(keys, host_indices, _parent(extra_info))
        return _leading(count, len(keys))

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return self._for_each(transfers, Pages.load)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        def store(pages: Pages, keys: Sequence[str], indices: Any) -> int:
            # A state needs no earlier state. As its child, it would be evicted ahead of that one.
            is_state = pages is self._pools.get(PoolName.MAMBA)
            return pages.store(keys, indices, None if is_state else _parent(extra_info))

        return self._for_each(transfers, store)

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def batch_get(
        self, keys: Sequence[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        pages = self._pools[PoolName.KV]
        if target_locations is None:
            target_locations = [pages.pool.get_dummy_flat_data_page() for _ in keys]
        count = pages.load_flat(keys, target_locations)
        return [*target_locations[:count], *[None] * (len(keys) - count)]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], None if value is None else [value])

    def batch_set(
        self,
        keys: Sequence[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        pages = [] if values is None else values
        return self._pools[PoolName.KV].store_flat(keys, pages, None) == len(keys)

    def clear(self) -> None:
        """Purges this model's blocks, and with a salt only that tenant's, on every node."""
        nodes = self._options.get("node", DEFAULT_NODE)
        flags = [f"--model={self._model}"]
        flags += [
            f"--{n}={self._options[n]}" for n in ("salt", "credentials") if self._options.get(n)
        ]
        # The nodes of a list need not form a cluster, so each is asked.
        addresses = nodes.split(",") if isinstance(nodes, str) else nodes
        failures = []
        for node in addresses:
            command = [sys.executable, "-m", "towpath", "purge", f"--node={node}", *flags]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                failures.append(f"{node}: {done.stderr.strip()}")
            elif done.stderr.strip():
                _log.warning("The purge at %s says: %s", node, done.stderr.strip())
        if len(failures) == len(addresses):
            raise Error(f"the purge failed at {'; '.join(failures)}")
        if failures:
            _log.warning(
                "The purge failed at %s. Outside a cluster, those nodes keep the blocks.",
                "; ".join(failures),
            )

    def close(self) -> None:
        for pages in self._pools.values():
            pages.blocks.close()
        self._bypasses.log_totals()

    def _register(self, name: str, pool: Any, in_place: bool) -> None:
        if isinstance(pool, PageInterleaveHostPool):
            raise Unsupported(
                "Towpath cannot store pages that --enable-kv-cache-sharding deals out"
            )
        config = self._config
        # MLA's latents are the same on all ranks, but its states and MHA drafts are not.
        is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
        by_rank = (
            not config.is_rank_replicated
            or name == PoolName.MAMBA
            or (is_draft and isinstance(pool, MHATokenToKVPoolHost))
        )
        scope = {
            "sglang": [config.model_name, str(name)],
            "tp": [config.tp_rank, config.tp_size] if by_rank else None,
            "pp": [config.pp_rank, config.pp_size],
            "cp": [config.attn_cp_rank, config.attn_cp_size, config.dcp_rank, config.dcp_size],
        }
        pages = Pages(
            pool,
            self._options,
            self._model,
            lambda: [scope, self._weights.describe()],
            self._bypasses,
            in_place=in_place,
        )
        if name in self._pools:
            self._pools[name].blocks.close()
        self._pools[name] = pages

    def _restorable_ends(self, keys: Sequence[str], transfer: Any) -> Sequence[int]:
        """The prefix lengths, in pages, for which the pool has all that it needs."""
        blocks = self._pools[transfer.name].blocks
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return range(1, blocks.lookup(keys) + 1)
        if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
            step = max(1, transfer.block_pages)
            return range(step, blocks.lookup(keys[step - 1 :: step]) * step + 1, step)
        window = max(1, len(transfer.keys or ()))
        ends, streak = [], 0
        for end, present in enumerate(blocks.lookup_each(keys), 1):
            streak = streak + 1 if present else 0
            if streak >= min(window, end):
                ends.append(end)
        return ends

    def _for_each(
        self, transfers: Any, copy: Callable[[Pages, Sequence[str], Any], int]
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            keys, indices = transfer.keys or [], transfer.host_indices
            pages = self._pools[transfer.name]
            # As in SGLang's own backends, a transfer that lacks its slots fails without raising.
            fits = indices is not None and len(indices) == len(keys) * pages.span
            count = copy(pages, keys, indices) if fits else 0
            if keys and not fits:
                self._bypasses.note("no_slots", f"SGLang gave no host slots for {transfer.name}")
            results.setdefault(transfer.name, []).extend(_leading(count, len(keys)))
        return results


pass_prefix_keys_to(TowpathStorage)
watch_updates()
