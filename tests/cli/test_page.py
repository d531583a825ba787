"""The status page in a browser, over statuses of our own making and over real nodes."""

import html
import itertools
import json
import re
import shutil
import subprocess

import pytest
from checkpoints import Checkpoint
from processes import ROOT, towpath_json, wait_until
from web_servers import WebServer

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Debian's chromium")

PAGE = ROOT / "node/status/page.html"
MARKUP = '<img src=x onerror="document.title=1">\\"é'
MIB, GIB = 1 << 20, 1 << 30
REASONS = ["never_seen", "evicted", "expired", "purged", "holder_lost", "damaged", "timed_out"]
NEW_KEYS = {"lookups", "misses", "sizing", "usage", "placement", "quotas", "history", "traffic"}


def browse(url, folder, *flags, milliseconds=1500):
    """Returns the document as it is after that long by the page's own clock."""
    flags += ("--headless", "--no-sandbox", "--no-proxy-server", "--disable-background-networking")
    flags += ("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--dump-dom")
    flags += (f"--virtual-time-budget={milliseconds}", f"--user-data-dir={folder}/browser")
    done = subprocess.run(["chromium", *flags, url], capture_output=True, text=True, timeout=120)
    return done.stdout.partition("<script>")[0]


class Shown:
    def __init__(self, document):
        self.document = document
        assert "<title>Towpath</title>" in document and "<img" not in document
        assert not re.search("NaN|undefined|Infinity|cannot be shown", document), self["summary"]

    def markup(self, part):
        return re.search(f'id="{part}"[^>]*>(.*)', self.document)[1]

    def __getitem__(self, part):
        """The text of one part of the page."""
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.markup(part))).split())

    def heights(self, part, line="first"):
        """The points of a chart's line, in percent of the chart's height."""
        path = re.search(f'class="{line}" d="([^"]*)"', self.markup(part))[1]
        return [round(100 - float(y)) for y in re.findall(r" ([\d.]+)", path)]


def serving(*statuses):
    """The page, and the statuses in turn, of which the last stays. None stands for a failure."""
    replies = itertools.chain(statuses, itertools.repeat(statuses[-1]))

    def answer(request):
        if request.path == "/":
            return 200, PAGE.read_bytes(), {"Content_Type": "text/html"}
        status = next(replies)
        return (200, json.dumps(status), {}) if status else (503, "stopping", {})

    return WebServer(answer)


@pytest.fixture
def view(tmp_path):
    def view(*statuses):
        with serving(*statuses) as server:
            document = browse(server.url, tmp_path, milliseconds=2000 * len(statuses) - 500)
        assert {each.path for each in server.requests} == {"/", "/status.json"}
        return Shown(document)

    return view


def outcome(found, **misses):
    return {
        "lookups": {"asked_blocks": found + sum(misses.values()), "found_blocks": found},
        "misses": dict.fromkeys(REASONS, 0) | misses,
    }


def loads(transport, counts):
    latency = {"counts": [*counts, *[0] * (19 - len(counts))], "seconds": 1}
    return {"transport": transport, "operation": "load", "bytes": 3 * GIB, "latency": latency}


def member(number, **more):
    memory = {"name": "memory", "capacity_bytes": 16 * GIB, "used_bytes": 12 * GIB}
    return {
        "address": f"10.0.0.{number}:7411",
        "incarnation": str(number),
        "state": "ready",
        "version": "0.1.0",
        "clients": 2,
        "leases": 1,
        "tiers": [memory | {"blocks": 6000, "hit_blocks": 600}],
        "counters": {"requested_blocks": 600, "hit_blocks": 600, "evicted_blocks": 900},
        "warnings": [],
    } | more


def busy_status():
    """Every load hits, and yet 4 of 10 blocks that are looked up miss."""
    totals = outcome(600, never_seen=100, evicted=290, holder_lost=10)
    quota = {"tier": "memory", "tenant": MARKUP, "used_bytes": GIB, "quota_bytes": 4 * GIB}
    experts = {"model": MARKUP, "count": 2, "load": [[0, 1, 70], [1, 3, 5]], "standby": ""}
    warnings = [{"kind": "shortage", "subject": "", "message": MARKUP, "count": 3}]
    curve = {0.25: 0.2, 0.5: 0.4, 1: 0.6, 2: 0.8, 4: 0.89, 8: 0.9}
    cluster = member(0) | totals
    cluster["counters"] = cluster["counters"] | {"quota_evictions": 40}
    cluster |= {
        "sizing": [
            {"factor": factor, "capacity_bytes": int(factor * 16 * GIB), "hit_rate": rate}
            for factor, rate in curve.items()
        ],
        "usage": [
            {"model": "small", "tenant": MARKUP, **outcome(50, never_seen=50)},
            {"model": "large", "tenant": "", **outcome(550, evicted=290, holder_lost=10)},
            {"others": True, **outcome(0, never_seen=50)},
        ],
        "placement": {
            "copied_blocks": 11,
            "passed_blocks": 12,
            "handed_over_blocks": 13,
            "received_blocks": 36,
            "received_bytes": 72 * MIB,
            "dropped_copies": 4,
            "failures": 1,
        },
        "history": {
            "step_seconds": 10,
            "asked_blocks": [400, 0, 400, 200],
            "found_blocks": [100, 0, 300, 200],
            "evicted_blocks": [100, 0, 200, 600],
            "loaded_bytes": [200 * MIB, 0, 400 * MIB, MIB],
            "stored_bytes": [100 * MIB, 0, 200 * MIB, MIB],
        },
        "traffic": [loads("shm", [0, 0, 0, 100]), loads("rdma", [])],
    }
    space = {"model": MARKUP, "revision": MARKUP, "tenant": MARKUP, "tier": "memory", "bytes": GIB}
    first = member(1, **totals, quotas=[quota], experts=experts, warnings=warnings)
    return {"members": [first], "absent": [], "cluster": cluster, "namespaces": [space]}


def test_a_busy_cluster_shows_its_lookups_and_what_to_do_about_the_misses(view):
    shown = view(busy_status())
    assert shown["headline"].startswith("60.0% hit rate 20 MiB/s loaded, last minute 10 MiB/s")
    assert "60.0% of the 1,000 blocks" in shown["hits"]
    assert shown.heights("hits") == [25, 75, 100]
    assert re.fullmatch(
        "Evicted 72.5% 290 blocks.*Add memory.*Never seen 25.0%.*Holder lost 2.5%.*SIGTERM.*",
        shown["misses"],
    )
    assert "80.0% at twice" in shown["sizing"] and "128 GiB 90.0%" in shown["sizing"]
    assert shown.heights("sizing") == [20, 40, 60, 80, 89, 90]
    assert re.search("large . 64.7% 850 Evicted, 96.7% small.*all others 0.0% 50", shown["usage"])
    assert (shown.heights("throughput"), shown.heights("evictions")) == ([50, 0, 100],) * 2
    assert (
        shown.heights("throughput", "second") == [25, 0, 50] and "40 MiB/s" in shown["throughput"]
    )
    assert "900 blocks, 40 for quotas. 20/s" in shown["evictions"]
    assert shown["traffic"].endswith("carried shm load 2 ms 2.98 ms 100 3 GiB")
    assert "1 GiB of 4 GiB memory 10.0.0.1:7411" in shown["quotas"]
    assert re.match(r"Copied 11.*on 12.*over 13.*36 \(72 MiB\).*Failed 1", shown["placement"])
    assert "<canvas" in shown.markup("experts") and "0 1 70 1" in shown["experts"]
    for part in ("usage", "quotas", "warnings", "experts", "namespaces"):
        assert MARKUP in shown[part]
    assert shown["uncounted"] == "" and "//" not in shown.document


def test_latency_is_charted_from_the_changes_and_the_figures_outlast_the_node(view):
    first, slower, joined = (busy_status() for _ in range(3))
    slower["cluster"]["traffic"] = [loads("shm", [0, 0, 0, 100, 0, 10])]
    joined["cluster"]["traffic"] = [loads("shm", [0, 0, 0, 100, 0, 10, 0, 0, 500])]
    joined["members"].append(member(2, **outcome(0)))
    shown = view(first, slower, joined, None)
    assert "40 ms 20 ms 0 ms" in shown["latency"]
    assert (shown.heights("latency"), shown.heights("latency", "second")) == ([50], [74])
    assert "does not answer (stopping)" in shown["summary"] and "60.0%" in shown["hits"]


def test_older_silent_and_absent_members_are_named(view):
    status = busy_status()
    silent = {"address": "10.0.0.3:7411", "incarnation": "3", "state": "silent", "problem": "late"}
    status["members"] += [member(2), silent]
    status["absent"] = [{"address": "10.0.0.4:7411", "problem": "refused"}]
    shown = view(status)
    assert shown["uncounted"].endswith("older release: 10.0.0.2:7411.")
    assert re.search("2:7411 ready 12 GiB of 16 GiB .*3:7411 silent .* absent", shown["members"])
    assert "absent: refused" in shown["warnings"] and "3:7411 late" in shown["warnings"]
    assert "2 of 4 members ready" in shown["headline"]


def test_a_status_of_the_last_release_gives_no_hit_rate(view):
    status = busy_status()
    for part in (status["cluster"], *status["members"]):
        for key in NEW_KEYS:
            part.pop(key, None)
    shown = view(status)
    assert "does not report" in shown["hits"] and "12 GiB of 16 GiB 6,000" in shown["tiers"]


def test_the_page_has_the_bounds_of_the_programs_histograms():
    def numbers(pattern, path):
        return [float(each) for each in re.search(pattern, path.read_text())[1].split(",")]

    bounds = numbers(r"bounds\{([^}]*)", ROOT / "core/histogram.hpp")
    assert numbers(r"BOUNDS = \[([^]]*)", PAGE) == bounds


def test_real_nodes_show_the_hit_rate_that_their_clients_saw(tmp_path, start_node):
    first = start_node("--http", "127.0.0.1:0", "--tenant-quota", "1MiB", memory="2MiB")
    url = f"http://{first.status()['members'][0]['http']}/"
    idle = Shown(browse(url, tmp_path))
    assert "No client has looked" in idle["hits"] and idle["misses"] == "No block has missed."

    more = ("--disk", tmp_path / "disk", "--disk-size", "2MiB")
    more += ("--experts", Checkpoint().save(tmp_path / "model"))
    second = start_node("--join", first.address, *more)
    wait_until(lambda: len(first.members()) == 2)
    trace = tmp_path / "trace.jsonl"
    prompts = [list(range(100 * each, 100 * each + 5)) for each in (1, 1, 2, 2, 2)]
    trace.write_text("".join(json.dumps({"hash_ids": each}) + "\n" for each in prompts))
    nodes = f"{first.address},{second.address}"
    assert towpath_json("replay", trace, "--node", nodes)["hit_blocks"] == 15
    shown = Shown(browse(url, tmp_path))
    assert "60.0% of the 25 blocks" in shown["hits"] and shown.heights("hits")
    assert shown["misses"].startswith("Never seen 100.0% 10 blocks.")
    assert "towpath/replay" in shown["usage"] and len(shown.heights("sizing")) == 6
    assert "shm load" in shown["traffic"] and f"of 1 MiB memory {first.address}" in shown["quotas"]
    assert all(f"{node.address} ready" in shown["members"] for node in (first, second))
    assert "disk" in shown["tiers"] and "<canvas" in shown.markup("experts")
