"""Writes the results into docs/performance.md and the README, and draws them."""

import re
import subprocess
import textwrap
from pathlib import Path

from peer_bench import chart, readme, table
from peer_bench.catalog import CONTESTS
from peer_bench.contests import THREADS
from peer_bench.report import Result

START, END = "<!-- peers -->", "<!-- /peers -->"
METHOD = """\
`bench/peers [--json] [ROW...]` installs the peers and measures them beside Towpath, all from \
Python; `--docs` writes the rows that it ran into this section, and `--alone` runs only \
Towpath. Each system takes nine turns in alternating order while the \
others are stopped, on the same cores, and every result is verified. A ratio is the median of \
those nine pairs, and above 1 means that Towpath is better. Ratios in bold miss their target. \
Peers run with several settings, of which the table shows the best and the JSON all. CPU is \
the time of all of a system's processes for one operation, divided by Towpath's; a target \
of "CPU 0.5" allows Towpath twice the peer's time."""
WORK = """\
- **Relay:** tensors of 4 KiB, 64 KiB, 1 MiB or 64 MiB (also for `tcp`) go to a second process
  one by one. Each is announced with `pickle` on a Unix socket, and timed until its source is
  free again. `stream` has 32 tensors of 64 KiB in flight, and `async` has an asyncio loop on
  both sides. Every tensor has a source and a destination of its own, so none is in a cache.
  - Towpath has the source in its pool, except in `ordinary` and `tcp`. It announces the put's
    metadata, where NIXL and Mooncake announce one address.
  - NIXL and Mooncake have both sides' buffers registered beforehand. NIXL polls on both sides,
    reuses its requests, and does not watch for failed peers. Mooncake has only TCP here.
  - Over TCP, Towpath alone takes checksums.
- **KV:** 128 blocks of 2 MiB go to a server and come back. Towpath evicts and takes checksums
  as it goes; the peers are emptied outside the timing. Redis is spoken to straight from and
  into the blocks.
  - `small` is the time to look up a prompt of eight 64 KiB blocks and then load it, for 256
    prompts in turn, each into pages of its own. Mooncake takes one batch call for each step.
    Redis takes one `EXISTS` and one `MGET`, whose reply one system call scatters into the blocks.
- **Disk:** 256 blocks of 2 MiB are read into the cache's memory (`read`), or on into an
  engine's tensors (`load`). The kernel's counters must show that all came from the disk; a
  hypervisor may still cache them. Towpath alone verifies checksums. `fs_native` is LMCache's
  C++ connector by itself, reading into huge pages.
- **MoE:** a layer of Qwen3-30B-A3B's shape with random BF16 weights and routing, at 1 (`decode`),
  16 (`batch`) and 512 (`prefill`) tokens, with a thread for each core. Each token's output must be
  within 2% of FP32, and the JSON has the worst error. To fit in 15 GB, only each peer's fastest
  settings stay after a heat of five turns.
  - In the `q4` rows both sides read the same Q4_K weights from one GGUF file. Both round the
    activations to 8 bits, and must be within 3% of FP32 on the dequantised weights.
  - llama.cpp is PyPI's `llama-cpp-python`, whose ggml libraries are compiled for the processor.
    They run the graph that llama.cpp builds for this layer, from after its router, in huge pages.
    It is tried with BF16 and F16 weights, and with Q4_K both repacked, as its loader would choose,
    and as stored, which uses its tiled kernel.
  - zentorch runs the op that vLLM calls on AMD processors. Its BF16 kernels need AVX-512 with
    BF16, so elsewhere it runs only in FP32, and vLLM would not use it.
  - PyTorch runs eagerly, expert by expert.
- **vLLM:** each connector serves the same engine, vLLM's CPU build, with a random FP32 Llama
  that has 64 KiB of KV a token and little compute. The scheduler and the worker share a
  process, as on one GPU, and the model leaves one core free. Each connector has a cache of 384
  MiB, and vLLM's own has 144 MiB. Every answer's log probabilities must be within 0.002 of
  those that transformers computes with no cache.
  - `hit` is the time to the first token on a prefix of 2,048 tokens that only the connector
    has, minus that of a hit in the same engine's own cache. A turn is the median of seven such
    pairs, and the JSON has both times.
  - `trace` is the mean time to the first token over 540 requests, after 120 to warm up, and its
    ratio is one of means. The requests come one at a time, from a seeded model of [coding
    agents' conversations](https://github.com/callanjfox/kv-cache-tester) with 512 times fewer
    tokens. The conversations grow and pause, and together need over twice the cache; the pauses
    set the order, and are not waited out. The JSON has the share of tokens that were cached.
  - `miss` is the prompt and answer tokens a second for four new prompts at once, of 260 tokens
    with answers of 8, over 45 turns. Its baseline is the engine with no connector. The prompts
    are then asked for again, and the JSON has the share that was saved.
  - Mooncake keeps its cache inside the engine's process, so a load is a plain copy and a
    restart loses it. Towpath and LMCache keep theirs in a server, and share memory with it.
    The peers' leases and eviction are sped up to suit the small cache, which for LMCache takes
    a change to its server's timer. Each peer has one choice of settings for `trace`, and one
    for the other rows.
- **LMCache's adapters:** `l2` is LMCache's own `bench l2`, which stores, looks up, loads and
  verifies 64 objects of 2 MiB, in four batches at once. The figure is the bytes in and out over
  the time of the three steps, and the JSON has each step."""


def _hardware(disk: str) -> str:
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processor)
    # A virtual machine's model name often leaves out the generation.
    numbers = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", processor)
    generation = f"family {numbers[1]} model {numbers[2]}, " if numbers else ""
    flags = set(processor.split())
    features = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2"}
    vectors = next((name for flag, name in features.items() if flag in flags), "no AVX2")
    system = subprocess.check_output(["findmnt", "-fno", "FSTYPE", "-T", disk], text=True).strip()
    return (
        f"a {'virtual ' * ('hypervisor' in flags)}machine with {THREADS} "
        f"cores ({model[1] if model else 'unknown model'}, {generation}{vectors}) and {system}"
    )


def _place(entry: table.Entry) -> int:
    """Rows keep the order of the contests, and a row's further settings come right after it."""
    names = [
        row.name + entrant.suffix
        for contest in CONTESTS
        for row in contest.rows
        for entrant in contest.entrants
    ]
    return names.index(entry.name) if entry.name in names else len(names)


def write(results: list[Result], folder: Path, disk: str) -> None:
    """Rows that are not among the results keep their figures, hardware and versions."""
    page = folder / "performance.md"
    text = page.read_text(encoding="utf-8")
    if START not in text or END not in text:
        text += f"\n## Beside its peers\n\n{START}\n{END}\n"
    before, _, rest = text.partition(START)
    section, _, after = rest.partition(END)
    measured = [table.Entry.of(each, _hardware(disk)) for each in results]
    latest = {each.name: each for each in [*table.parse(section), *measured]}
    entries = sorted(latest.values(), key=_place)
    parts = [
        START,
        textwrap.fill(METHOD, table.WIDTH),
        *table.sources(entries),
        "![Towpath's speed in each row, relative to the best peer's](peers.svg)",
        table.table(entries),
        WORK,
        END,
    ]
    page.write_text(before + "\n\n".join(parts) + after, encoding="utf-8")
    bars = [bar for each in entries if (bar := each.bar())]
    chart.draw(bars, folder / "peers.svg")
    readme.write(bars, folder.parent / "README.md")
