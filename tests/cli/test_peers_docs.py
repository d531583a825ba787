"""What `bench/peers --docs` writes, given results. Measuring them needs the peers."""

import importlib
import shutil

from processes import ROOT


def result(name, peer, ratio):
    figures = {"value": 2.0, "cpu_seconds": 1.0}
    theirs = {"name": peer, "version": "9.9", "settings": "best", "ratio": ratio, "target": 1.1}
    return figures | {"name": name, "unit": "ms", "baseline": peer, "peers": [theirs | figures]}


def test_moe_rows_are_rewritten_and_all_others_are_kept(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    docs = importlib.import_module("peer_bench.docs")
    monkeypatch.setattr(docs.chart, "draw", lambda *_: None)
    (tmp_path / "docs").mkdir()
    names = ["README.md", "docs/performance.md"]
    for name in names:
        shutil.copy(ROOT / name, tmp_path / name)
    ratios = {"decode": 1.5, "batch": 0.9, "prefill": 2.5, "decode.q4": 1.2, "prefill.q4": 1.4}
    # The second run must read back what the first wrote.
    for rows in ["prefill.q4", "decode"], ["decode.q4", "batch", "prefill"]:
        results = [result(f"moe.{row}", "llama.cpp", ratios[row]) for row in rows]
        docs.write(results, tmp_path / "docs", str(tmp_path))
    readme, page = ((tmp_path / name).read_text() for name in names)
    assert (
        "| a MoE layer in BF16, at 1, 16 and 512 tokens | 1.50, **0.90** and 2.50 (llama.cpp) |\n"
        "| a MoE layer in Q4_K, at 1 and 512 tokens | 1.20 and 1.40 (llama.cpp) |\n"
    ) in readme

    def others(text):
        return [each for each in docs.table.parse(section(text)) if "moe." not in each.name]

    def section(text):
        return text.partition(docs.START)[2].partition(docs.END)[0]

    def rest(text):
        return [line for line in text.splitlines() if not line.startswith("| a MoE layer")]

    old_readme, old_page = ((ROOT / name).read_text() for name in names)
    # So the README's other lines also say what the page does.
    assert rest(readme) == rest(old_readme) and others(page) == others(old_page) != []
    written = [each.bar() for each in docs.table.parse(section(page)) if "moe." in each.name]
    assert written == [(f"moe.{row}", ratio, "llama.cpp") for row, ratio in ratios.items()]


def test_a_cpu_target_is_shown_and_its_miss_is_marked(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    table = importlib.import_module("peer_bench.table")
    row = result("disk.read", "LMCache", 1.2)
    for seconds, cell in (0.6, "0.60"), (0.4, "**0.40**"):
        row["peers"][0] |= {"cpu_seconds": seconds, "cpu_target": 0.5}
        assert table.Entry.of(row, "").lines[0][-3:] == [cell, "1.20", "1.1, CPU 0.5"]
