"""The chart on a real control plane. Its machines are only objects, so no container starts."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from chart import ALL_OPTIONS
from etcd import Etcd
from processes import ROOT, Process, free_port, run, wait_until
from tools import CHART, block_with, needs

pytestmark = needs("helm", "kubectl", "kube-apiserver", "etcd", "etcdctl", "openssl")

GPU = {"nvidia.com/gpu.present": "true"}
MACHINES = {
    "gpu-1": (GPU, "nvidia.com/gpu"),
    "gpu-2": (GPU, "nvidia.com/gpu"),
    "gpu-3": (GPU, None),
    "gpu-reserved": (GPU, "example.com/reserved"),
    "cpu": ({}, None),
}


def create(*objects):
    whole = {"apiVersion": "v1", "kind": "List", "items": objects}
    run("kubectl", "create", "-f", "-", input=json.dumps(whole))


def listed(kind, *flags):
    return json.loads(run("kubectl", "get", kind, "-o", "json", *flags))["items"]


def machine(name, labels, taint):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []},
        "status": {"capacity": {"cpu": "64", "memory": "512Gi", "pods": "110"}},
    }


def schema_of(example):
    if isinstance(example, list):
        return {"type": "array", "items": schema_of(example[0])}
    if example is dict:
        return {"type": "object", "additionalProperties": {"type": "string"}}
    if example is str:
        return {"type": "string"}
    return {"type": "object", "properties": {key: schema_of(x) for key, x in example.items()}}


def stand_in(kind, **spec):
    """A definition of one of the Prometheus Operator's kinds, with only these fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": schema_of({"spec": spec})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def start_api_server(stack, folder):
    etcd, port = stack.enter_context(Etcd(folder / "etcd")), free_port()
    run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-out", folder / "key.pem")
    (folder / "tokens").write_text("test-token,admin,1,system:masters\n")
    flags = {
        "etcd-servers": etcd.url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "test",
        "service-account-key-file": folder / "key.pem",
        "service-account-signing-key-file": folder / "key.pem",
        "service-cluster-ip-range": "10.96.0.0/24",
        "endpoint-reconciler-type": "none",
        # No kubelet would take the taint of a new machine off again.
        "disable-admission-plugins": "TaintNodesByCondition",
    }
    server = Process("kube-apiserver", *(f"--{name}={value}" for name, value in flags.items()))
    stack.enter_context(server)
    cluster = {"server": f"https://127.0.0.1:{port}"}
    cluster["certificate-authority"] = str(folder / "apiserver.crt")
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    Path(os.environ["KUBECONFIG"]).write_text(json.dumps(config))

    def is_ready():
        assert server.process.poll() is None, server.log()
        return not subprocess.run(
            ["kubectl", "get", "--raw=/readyz"], capture_output=True
        ).returncode

    wait_until(is_ready)


@pytest.fixture(scope="module", autouse=True)
def control_plane(own_environment, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        start_api_server(stack, tmp_path_factory.mktemp("kubernetes"))
        flags = (
            "--kubeconfig",
            os.environ["KUBECONFIG"],
            "--leader-elect=false",
            "--secure-port=0",
        )
        controllers = "--controllers=daemonset,endpointslice,serviceaccount"
        stack.enter_context(Process("kube-controller-manager", *flags, controllers))
        stack.enter_context(Process("kube-scheduler", *flags))
        relabeling = {"action": str, "sourceLabels": [str], "targetLabel": str}
        endpoint = {"port": str, "path": str, "interval": str, "relabelings": [relabeling]}
        rule = {"alert": str, "expr": str, "for": str, "labels": dict, "annotations": dict}
        create(
            stand_in("PodMonitor", selector={"matchLabels": dict}, podMetricsEndpoints=[endpoint]),
            stand_in("PrometheusRule", groups=[{"name": str, "rules": [rule]}]),
            *(machine(name, *rest) for name, rest in MACHINES.items()),
        )
        run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        yield


def paste(words):
    run("bash", "-ec", block_with(words), cwd=ROOT)


def report(pod, **status):
    """Says what a kubelet would."""
    patch = ("--subresource=status", "--type=merge", "--patch", json.dumps({"status": status}))
    run("kubectl", "patch", "pod", pod["metadata"]["name"], *patch)


def test_the_docs_commands_reach_tainted_gpu_machines_and_update_them_one_at_a_time():
    def nodes():
        return listed("pods", "--selector=app.kubernetes.io/name=towpath")

    def hosts():
        return sorted(each["spec"].get("nodeName", "") for each in nodes())

    def published():
        found = [x for part in listed("endpointslices") for x in part["endpoints"] or []]
        return sorted(each["addresses"][0] for each in found if each["conditions"]["ready"])

    paste("helm install")
    wait_until(lambda: hosts() == ["gpu-1", "gpu-2", "gpu-3"])
    assert listed("secrets", "--field-selector=metadata.name=towpath")[0]["data"].keys() == {
        each["key"] for each in nodes()[0]["spec"]["volumes"][1]["secret"]["items"]
    }
    run("kubectl", "create", "--validate=strict", "-f", "-", input=block_with("kind: Pod"))
    wait_until(lambda: "gpu" in run("kubectl", "get", "pod/engine", "-ojsonpath={.spec.nodeName}"))

    addresses = ["10.1.0.1", "10.1.0.2", "10.1.0.3"]
    for pod, address in zip(nodes(), addresses, strict=True):
        report(pod, podIP=address, podIPs=[{"ip": address}])
    wait_until(lambda: published() == addresses)

    paste("helm upgrade")
    assert len(listed("podmonitors,prometheusrules", "--selector=release=prometheus")) == 2
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    for pod in nodes():
        report(pod, phase="Running", conditions=[ready])
    wait_until(lambda: listed("daemonsets")[0]["status"].get("numberAvailable") == 3)
    run("helm", "upgrade", "towpath", CHART, "--reuse-values", "--set", "memory=32Gi")
    wait_until(lambda: listed("daemonsets")[0]["status"]["observedGeneration"] == 2)
    wait_until(lambda: any("deletionTimestamp" in each["metadata"] for each in nodes()))
    stopping = [each["metadata"].get("deletionGracePeriodSeconds", 0) for each in nodes()]
    assert sorted(stopping) == [0, 0, 60]


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ((), 2),
        (ALL_OPTIONS, 6),
        ((*ALL_OPTIONS, "--set=hostNetwork=true,networkPolicy.enabled=false"), 5),
    ],
    ids=["defaults", "all options", "host network"],
)
def test_the_api_server_takes_every_object_with_no_warning(flags, count):
    def strictly(manifests):
        command = "kubectl create --dry-run=server --validate=strict --warnings-as-errors -f -"
        return subprocess.run(command.split(), input=manifests, capture_output=True, text=True)

    manifests = run("helm", "template", "strict", CHART, *flags)
    done = strictly(manifests)
    assert (done.stderr, done.stdout.count("created")) == ("", count)
    assert "unknown field" in strictly(manifests.replace("readinessProbe", "readyProbe")).stderr
