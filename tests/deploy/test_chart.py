"""What the chart makes of good and bad values."""

import json
import re
import subprocess

import pytest
from chart import ALL_OPTIONS, pod_of, render
from processes import ROOT, assert_refused, run
from tools import CHART, needs

pytestmark = needs("helm", "kubectl")


def test_the_chart_passes_helms_lint_and_has_the_programs_version():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, *ALL_OPTIONS)
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert pod_of(render())["containers"][0]["image"] == f"towpath:{version}"


@pytest.mark.parametrize(
    ("flags", "mebibytes", "seconds"),
    [
        ((), 17_440, 60),
        (("--set", "memory=1TiB,settings.experts_memory=24Gi"), (1024 + 24 + 1 + 2) * 1024, 60),
        (ALL_OPTIONS, (8 + 2 + 2 + 1) * 1024 + 16, 100 + 30 + 128),
    ],
    ids=["defaults", "experts", "slower tiers"],
)
def test_the_memory_limit_and_the_grace_period_follow_the_tiers(flags, mebibytes, seconds):
    pod = pod_of(render(*flags))
    resources = pod["containers"][0]["resources"]
    assert resources["limits"]["memory"] == resources["requests"]["memory"] == f"{mebibytes}Mi"
    assert pod["terminationGracePeriodSeconds"] == seconds


def test_settings_replace_and_remove_the_charts_own():
    def arguments(*flags):
        return set(pod_of(render(*flags, release="1.kv"))["containers"][0]["args"])

    usual = arguments("--namespace", "llm")
    assert {"--http-hide-tenants=true", "--join=towpath-1-kv.llm.svc:7411"} <= usual
    changes = "join=etcd://etcd:2379", "http_hide_tenants=false", "log_format=null"
    changed = arguments(*(f"--set=settings.{each}" for each in changes))
    assert changed - usual == {"--http-hide-tenants=false", "--join=etcd://etcd:2379"}
    assert len(changed) == len(usual) - 1


def test_the_network_policy_opens_the_nodes_ports_and_empty_lists_admit_nobody():
    objects = render(*ALL_OPTIONS)
    data, http = objects["NetworkPolicy"]["spec"]["ingress"]
    ports = {each["containerPort"] for each in pod_of(objects)["containers"][0]["ports"]}
    assert {each["port"] for each in data["ports"]} == ports - {7412}
    assert [each["port"] for each in http["ports"]] == [7412]
    closed = '--set-json=networkPolicy={"enabled": true, "clients": [], "monitors": []}'
    (rule,) = render(closed)["NetworkPolicy"]["spec"]["ingress"]
    assert rule["from"] == [{"podSelector": objects["DaemonSet"]["spec"]["selector"]}]


def test_the_chart_carries_the_dashboard_and_the_rules_unchanged():
    objects = render(*ALL_OPTIONS)
    dashboard = json.loads((CHART / "monitoring/dashboard.json").read_text())
    assert json.loads(objects["ConfigMap"]["data"]["towpath.json"]) == dashboard
    rules = [x for group in objects["PrometheusRule"]["spec"]["groups"] for x in group["rules"]]
    names = re.findall(r"alert: (\w+)", (CHART / "monitoring/alerts.yaml").read_text())
    assert [each["alert"] for each in rules] == names
    assert "{{ $labels.job }}" in rules[0]["annotations"]["summary"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("memroy=1Gi", ["memroy", "not allowed"]),
        ("memory=16G", ["memory", "Mi|Gi|Ti"]),
        ("memory=null", ["memory"]),
        ("drainSeconds=30s", ["drainSeconds", "integer"]),
        ("socketFolder=/run", ["socketFolder"]),
        ("disk.paths={nvme},disk.size=1Ti", ["paths", "^/"]),
        ("disk.paths={/mnt/nvme}", ["disk.paths and disk.size need each other"]),
        ("s3.url=bucket", ["url", "s3|https"]),
        ("quotas.memory.search=1Gi", ["search", "not allowed"]),
        ("quotas.disk.default=1Gi", ["quotas.disk is for a tier that is off"]),
        ("settings.log-level=debug", ["log-level"]),
        ("settings.drain_timeout=1m", ["use the value drainSeconds"]),
        ("settings.data_port=9000", ["settings.data_port cannot be changed"]),
        ("rdma.enabled=true", ["needs rdma.resources"]),
        ("rdma.enabled=true,rdma.resources.hca=1,settings.tls=true", ["turns RDMA off"]),
        ("hostNetwork=true,networkPolicy.enabled=true", ["the hosts' firewall"]),
    ],
)
def test_bad_values_are_refused_by_name(values, words):
    command = ["helm", "template", CHART, "--set", values]
    assert_refused(subprocess.run(command, capture_output=True, text=True), *words, status=1)
