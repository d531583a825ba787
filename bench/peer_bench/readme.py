"""Writes the README's table of speeds, so that it says what docs/performance.md says."""

import re
from pathlib import Path

from peer_bench.chart import Bar

_HEAD = "| work | Towpath's speed, as a multiple of the best alternative's |\n| --- | --- |\n"
_TABLE = re.compile(r"^\| work \| Towpath's speed.*\n(?:\|.*\n)+", re.MULTILINE)
_LINES = {
    "a cache hit in vLLM": ["vllm.hit"],
    "vLLM's first token in agents' conversations": ["vllm.trace"],
    "vLLM's throughput when nothing hits": ["vllm.miss"],
    "as LMCache's L2 adapter": ["lmcache.l2"],
    "relaying 4 KiB, 64 KiB, 1 MiB and 64 MiB from the relay's pool": [
        f"relay.{size}" for size in ("4k", "64k", "1m", "64m")
    ],
    "the same from ordinary memory": [
        f"relay.{size}.ordinary" for size in ("4k", "64k", "1m", "64m")
    ],
    "relaying a stream of 64 KiB, from the pool and from ordinary memory": [
        "relay.stream",
        "relay.stream.ordinary",
    ],
    "relaying 4 KiB with asyncio, and 64 MiB over TCP": ["relay.4k.async", "relay.tcp"],
    "storing and loading KV blocks": ["kv.store", "kv.load"],
    "looking up and loading eight small KV blocks": ["kv.small"],
    "KV from disk into memory, and on into the engine": ["disk.read", "disk.load"],
    "a MoE layer in BF16, at 1, 16 and 512 tokens": ["moe.decode", "moe.batch", "moe.prefill"],
    "a MoE layer in Q4_K, at 1 and 512 tokens": ["moe.decode.q4", "moe.prefill.q4"],
}


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _speeds(bars: list[Bar]) -> str:
    """A loss is bold, and a peer that all of the ratios share is named once."""
    ratios = [f"**{bar.ratio:.2f}**" if bar.ratio < 1 else f"{bar.ratio:.2f}" for bar in bars]
    if len({bar.baseline for bar in bars}) == 1:
        return f"{_listed(ratios)} ({bars[0].baseline})"
    return _listed([f"{ratio} ({bar.baseline})" for ratio, bar in zip(ratios, bars, strict=True)])


def write(bars: list[Bar], page: Path) -> None:
    """A line is left out unless all of its rows have been measured."""
    by_row = {bar.row: bar for bar in bars}
    lines = "".join(
        f"| {work} | {_speeds([by_row[row] for row in rows])} |\n"
        for work, rows in _LINES.items()
        if by_row.keys() >= set(rows)
    )
    text, found = _TABLE.subn(lambda _: _HEAD + lines, page.read_text(encoding="utf-8"))
    if found != 1:
        raise ValueError(f'{page} needs one table whose head starts with "work | Towpath\'s speed"')
    page.write_text(text, encoding="utf-8")
