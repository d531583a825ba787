import json
import os
import pty
import random
import subprocess
from pathlib import Path

import pytest
from processes import (
    SANITIZED,
    TOWPATH,
    TRACES,
    assert_refused,
    state_of,
    towpath,
    towpath_json,
    wait_until,
)

SMALL = [[1, 2, 3], [1, 2, 4], [], [2**64 - 1, -7], [1, 2, 3, 5]]


def lines(requests, **extra):
    return "".join(
        json.dumps({**extra, "hash_ids": ids}, ensure_ascii=False) + "\n" for ids in requests
    )


def replay(tmp_path, content, *arguments):
    (tmp_path / "chat.jsonl").write_bytes(content)
    totals = towpath_json("replay", tmp_path / "chat.jsonl", *arguments)
    assert totals.pop("seconds") > 0
    return totals


@pytest.mark.skipif(SANITIZED, reason="the whole traces take minutes with sanitizers")
@pytest.mark.parametrize(
    ("trace", "tokens", "hits"),
    [
        ("conversation", 1_000_000, 15_370),
        ("conversation", 3_000_000, 39_258),
        ("conversation", 10_000_000, 82_273),
        ("conversation", 50_000_000, 104_870),
        ("synthetic", 1_000_000, 17_351),
        ("synthetic", 3_000_000, 37_703),
        ("synthetic", 10_000_000, 69_059),
        ("synthetic", 50_000_000, 77_953),
    ],
)
def test_lru_gets_exactly_the_reference_hits(trace, tokens, hits):
    path = TRACES / f"{trace}_trace.jsonl"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    if SANITIZED and (trace, tokens) != ("synthetic", 3_000_000):
        pytest.skip("one trace is enough under the sanitizers")
    totals = towpath_json(
        "replay", path, "--capacity-tokens", tokens, "--bytes-per-token", 2, "--policy", "lru"
    )
    assert (totals["hit_blocks"], totals["mismatches"]) == (hits, 0)
    assert totals["max_round_trips"] == 3


@pytest.mark.skipif(SANITIZED, reason="the whole traces take minutes with sanitizers")
@pytest.mark.parametrize(
    ("trace", "tokens", "least_hits"),
    [
        ("conversation", 1_000_000, 1.3 * 15_370),
        ("conversation", 3_000_000, 1.15 * 39_258),
        ("agent", 1_000_000, 1.15 * 641_163),
        ("synthetic", 1_000_000, 0.98 * 17_351),
        ("synthetic", 3_000_000, 0.98 * 37_703),
        ("synthetic", 10_000_000, 0.98 * 69_059),
    ],
)
def test_the_default_policy_beats_lru(trace, tokens, least_hits):
    path = TRACES / f"{trace}_trace.jsonl"
    if SANITIZED or not path.exists():
        pytest.skip(f"it needs {path}, and a build with no sanitizer")
    totals = towpath_json("replay", path, "--capacity-tokens", tokens, "--bytes-per-token", 2)
    assert totals["hit_blocks"] >= least_hits and totals["mismatches"] == 0


@pytest.mark.skipif(SANITIZED, reason="the whole traces take minutes with sanitizers")
@pytest.mark.parametrize("policy", ["learned", "lru"])
@pytest.mark.parametrize("trace", ["conversation", "synthetic", "agent"])
def test_the_hit_rates_of_half_and_twice_the_capacity_are_foreseen(trace, policy):
    path = TRACES / f"{trace}_trace.jsonl"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    command = ("replay", path, "--bytes-per-token", 1, "--policy", policy, "--capacity-tokens")
    curve = towpath_json(*command, 1_000_000, "--sizing")["sizing"]
    assert [point["factor"] for point in curve] == [0.25, 0.5, 1, 2, 4, 8]
    for point in (curve[1], curve[3]):
        totals = towpath_json(*command, point["capacity_tokens"])
        assert point["hit_rate"] == pytest.approx(totals["hit_blocks"] / totals["blocks"], abs=0.03)


@pytest.mark.parametrize(("capacity", "bytes_per_token"), [(1, 1), (7, 3), (50, 129), (3, 4096)])
def test_hits_equal_those_of_a_plain_lru_list(tmp_path, capacity, bytes_per_token):
    choices = random.Random(capacity)
    requests, recent, hits = [], [], 0
    for _ in range(200):
        ids = [choices.randrange(1, 4)]
        while choices.random() < 0.8 and len(ids) < 30:
            ids.append(ids[-1] * 3 + choices.randrange(1, 4))
        requests.append(ids)
        hits += next((at for at, each in enumerate(ids) if each not in recent), len(ids))
        recent = (ids + [each for each in recent if each not in ids])[:capacity]
    sizes = ("--capacity-tokens", capacity * 512 + 511, "--bytes-per-token", bytes_per_token)
    totals = replay(tmp_path, lines(requests).encode(), *sizes, "--policy", "lru")
    assert (totals["hit_blocks"], totals["mismatches"]) == (hits, 0)
    assert totals["loaded_bytes"] == hits * 512 * bytes_per_token


def test_a_request_of_many_blocks_still_takes_three_round_trips(tmp_path):
    ids = list(range(50_000))
    sizes = ("--capacity-tokens", 30_000_000, "--bytes-per-token", 1)
    totals = replay(tmp_path, lines([ids[:20_000], ids]).encode(), *sizes)
    assert (totals["hit_blocks"], totals["max_round_trips"]) == (20_000, 3)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(lines(SMALL).encode(), id="clean"),
        pytest.param(lines(SMALL).encode("utf-8-sig"), id="BOM"),
        pytest.param(lines(SMALL).encode("utf-16"), id="UTF-16"),
        pytest.param(lines(SMALL).replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(("\n" + lines(SMALL).replace("\n", "\n \t\n")).encode(), id="blank lines"),
        pytest.param(lines(SMALL).strip().encode(), id="no last newline"),
        pytest.param(lines(SMALL, note="größe", deep={"hash_ids": "x"}).encode(), id="extra keys"),
        pytest.param(
            b"".join(lines([ids]).encode("utf-8-sig") for ids in SMALL), id="joined files"
        ),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    assert replay(tmp_path, content, "--bytes-per-token", 2) == {
        "requests": 5,
        "blocks": 12,
        "hit_blocks": 5,
        "stored_bytes": 7 * 1024,
        "loaded_bytes": 5 * 1024,
        "mismatches": 0,
        "max_round_trips": 3,
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": "1,2"}', '"hash_ids" must be a list of integers, found a string'),
        ('{"hash_ids": [1, 2.5]}', "found the number 2.5"),
        ('{"hash_ids": [18446744073709551616]}', "no 64-bit integer"),
        ('{"hash_ids": [true]}', "found a boolean"),
        ('{"hash_ids": null}', "found null"),
        ('{"ids": [1]}', '"hash_ids" is missing'),
        ("[1, 2]", "must be a JSON object"),
        ('{"hash_ids": [1, 2', "not valid JSON"),
        ('{"hash_ids": [1]}\0{"hash_ids": [2]}', "NUL"),
        pytest.param(
            '{"hash_ids": ' + "[" * 50_000 + "]" * 50_000 + "}", "found a list", id="deep"
        ),
        pytest.param(lines([[0] * 262_145]), "the limit is 262144", id="long"),
    ],
)
def test_a_bad_line_is_an_error_with_file_line_and_cause(tmp_path, line, cause):
    (tmp_path / "chat.jsonl").write_text(lines(SMALL[:1]) + "\r\n" + line + "\n")
    assert_refused(towpath("replay", "chat.jsonl", cwd=tmp_path), "error: chat.jsonl:3: ", cause)


def test_an_empty_trace_is_an_error(tmp_path):
    (tmp_path / "chat.jsonl").write_text("\n")
    assert_refused(towpath("replay", tmp_path / "chat.jsonl"), "no requests")


def test_a_later_run_verifies_what_an_earlier_one_stored_beside_other_sizes(tmp_path, start_node):
    node = start_node(memory=7 * 512 * (2 + 5 + 300) + 7 * 2048)
    for expected_hits in (5, 12):
        for size in (2, 5, 300):
            arguments = ("--node", node.address, "--bytes-per-token", size)
            totals = replay(tmp_path, lines(SMALL).encode(), *arguments)
            assert (totals["hit_blocks"], totals["mismatches"]) == (expected_hits, 0)


def test_the_generated_workload_follows_its_seed_and_shows_progress_on_a_terminal():
    arguments = ["replay", "--bytes-per-token", "1", "--json"]
    screen, terminal = pty.openpty()
    with subprocess.Popen([TOWPATH, *arguments], stdout=subprocess.PIPE, stderr=terminal) as run:
        first = json.load(run.stdout)
    assert b"replay [" in os.read(screen, 4096)
    again = towpath(*arguments)
    assert again.stderr == ""
    assert 0 < first["hit_blocks"] == json.loads(again.stdout)["hit_blocks"] < first["blocks"]
    assert json.loads(towpath(*arguments, "--seed", 2).stdout)["blocks"] != first["blocks"]


def test_its_node_is_a_second_process_that_dies_with_it(tmp_path):
    command = [TOWPATH, "replay", "--bytes-per-token", "256"]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as run:
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children")
        wait_until(children.read_text)
        node = int(children.read_text())
        run.kill()
    wait_until(lambda: state_of(node) in (None, "Z"))
