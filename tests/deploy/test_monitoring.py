"""The alert rules and the dashboard's queries, in a real Prometheus that scrapes real nodes."""

import json
import math
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
from processes import ROOT, Process, free_port, run, towpath_json, wait_until
from tools import CHART, block_with, get, needs

pytestmark = needs("prometheus", "promtool")

RULES = CHART / "monitoring/alerts.yaml"
ALERTS = re.findall(r"alert: (\w+)", RULES.read_text())
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
# What Grafana fills in for "All".
VARIABLES = {"job": "towpath", "__rate_interval": "1m", "__range": "3h"}
VARIABLES |= {x["name"]: x["allValue"] for x in DASHBOARD["templating"]["list"] if "allValue" in x}


class Prometheus(Process):
    """It has the docs' configuration, with other targets and shorter intervals."""

    def __init__(self, folder, targets):
        config = re.sub(r"targets: .*", f"targets: {targets}", block_with("scrape_configs"))
        config += "global: {scrape_interval: 500ms, evaluation_interval: 500ms}\n"
        (folder / "prometheus.yaml").write_text(config)
        shutil.copy(RULES, folder)
        self.address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
        super().__init__("prometheus", *flags, f"--web.listen-address={self.address}")
        wait_until(lambda: get(f"http://{self.address}/-/ready")[0] == 200)

    def ask(self, path, **parameters):
        status, body = get(f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200 and "warnings" not in json.loads(body), (parameters, body)
        return json.loads(body)["data"]

    def query(self, expression):
        """The labels and values that a graph would show."""
        expression = re.sub(r"\$(\w+)", lambda found: VARIABLES[found[1]], expression)
        found = self.ask("query", query=expression)["result"]
        pairs = [(each["metric"], float(each["value"][1])) for each in found]
        return [each for each in pairs if math.isfinite(each[1])]

    def value(self, expression):
        return sum(value for _, value in self.query(expression))

    def rules(self):
        return {x["name"]: x for group in self.ask("rules")["groups"] for x in group["rules"]}


def test_promtool_passes_the_rules_and_each_has_a_test_and_is_in_the_docs():
    cases = Path(__file__).with_name("alerts_test.yaml")
    assert f"{len(ALERTS)} rules found" in run("promtool", "check", "rules", "--lint-fatal", RULES)
    assert "SUCCESS" in run("promtool", "test", "rules", cases)
    for path in (cases, ROOT / "docs/deployment.md"):
        assert set(re.findall(r"\bTowpath[A-Z]\w+", path.read_text())) == set(ALERTS)


def test_every_query_has_data_after_traffic_and_every_rule_runs(tmp_path, cleanup, start_node):
    flags = ("--http", "127.0.0.1:0", "--http-hide-tenants", "true", "--tenant-quota", "192KiB")
    first = start_node(*flags, "--disk", tmp_path / "disk", "--disk-size", "2MiB")
    # Without experts, this setting draws a warning.
    second = start_node(*flags, "--join", first.address, "--experts-replicas", "3")
    targets = [each["http"] for each in second.status()["members"]]
    prometheus = cleanup.enter_context(Prometheus(tmp_path, targets))

    def replay(seed):
        trace = tmp_path / "trace.jsonl"
        prompts = [[1000 * (seed + at * at % 41) + x for x in range(8)] for at in range(200)]
        trace.write_text("".join(json.dumps({"hash_ids": each}) + "\n" for each in prompts))
        nodes = f"{first.address},{second.address}"
        return towpath_json("replay", trace, "--node", nodes, "--bytes-per-token", 8)

    # A rate needs a sample from before the traffic.
    lookups = "sum(towpath_kv_lookup_blocks_total)"
    before = replay(0)["blocks"]
    wait_until(lambda: prometheus.value(lookups) == before)
    totals = replay(100)
    wait_until(lambda: prometheus.value(lookups) == before + totals["blocks"])

    panels = {each["title"]: each["targets"] for each in DASHBOARD["panels"] if "targets" in each}
    for title, queries in panels.items():
        for each in queries:
            found = prometheus.query(each["expr"])
            assert found, f"{title} has no data from {each['expr']}"
            # Prometheus drops a label that is empty, as the tenant of these requests is.
            named = set(re.findall(r"{{(\w+)}}", each["legendFormat"])) - {"tenant"}
            assert all(named <= labels.keys() for labels, _ in found), title

    def shown(title):
        return prometheus.value(panels[title][0]["expr"])

    assert 0 < totals["hit_blocks"] < totals["blocks"]
    assert shown("Hit rate") == pytest.approx(totals["hit_blocks"] / totals["blocks"], abs=0.1)
    assert shown("Hit rate by model") + shown("Why blocks missed") == pytest.approx(1, abs=0.05)
    cluster = first.status()["cluster"]
    for title, key in (("Hit rate at another size", "hit_rate"), ("Those sizes", "capacity_bytes")):
        curve = {
            float(x["factor"]): value for x, value in prometheus.query(panels[title][0]["expr"])
        }
        assert curve == pytest.approx({x["factor"]: x[key] for x in cluster["sizing"]}, abs=0.01)
    for each in DASHBOARD["templating"]["list"][1:]:
        assert prometheus.query(re.fullmatch(r"label_values\((.*), \w+\)", each["query"])[1])

    # A rule is silent if it is healthy, and also if it misspells a metric or a label's value.
    rules = prometheus.rules()
    selectors = {
        x for y in rules.values() for x in re.findall(r"towpath_\w+(?:{.*?})?", y["query"])
    }
    of_groups = "towpath_kv_group_missing_workers"
    assert {each for each in selectors if not prometheus.query(each)} == {of_groups}
    assert of_groups.removeprefix("towpath_") in (ROOT / "node/status/metrics.cpp").read_text()

    assert [name for name, each in rules.items() if each["state"] == "firing"] == ["TowpathWarning"]
    second.kill()
    wait_until(lambda: prometheus.rules()["TowpathNodeDown"]["state"] == "pending")
    health = {name: each["health"] for name, each in prometheus.rules().items()}
    assert health == dict.fromkeys(ALERTS, "ok")
