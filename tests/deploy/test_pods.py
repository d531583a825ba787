"""The chart's containers without a kubelet: each gets its pod's address, mounts, user and limits
on capabilities from Linux namespaces, and this machine's /usr in place of the image."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from chart import ALL_OPTIONS, parse, pod_of, render
from namespaces import OWN_HOST, Hosts, after_mounting, ip, machines
from processes import TOWPATH, Process, run
from tools import block_with, get, needs, needs_namespaces
from web_servers import FaultyS3

pytestmark = [needs("helm", "kubectl", "setpriv"), needs_namespaces]

SECRETS = {"s3-keys": {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}}


class S3OnTheSwitch(FaultyS3):
    def server_bind(self):
        self.socket.bind((OWN_HOST, 0))
        self.server_port = self.socket.getsockname()[1]


class Host:
    def __init__(self, machine, folder, names, credentials):
        self.machine, self.address, self.names = machine, machine.host, names
        self.folder, self.credentials = folder / machine.name, credentials
        self.folder.mkdir()

    def source_of(self, pod, mount):
        (volume,) = (each for each in pod["volumes"] if each["name"] == mount["name"])
        if "hostPath" in volume:
            path = self.folder / volume["hostPath"]["path"][1:] / mount.get("subPath", "")
            path.mkdir(0o755, parents=True, exist_ok=True)
            return path
        path = Path(tempfile.mkdtemp(dir=self.folder))
        path.chmod(0o755)
        for each in self.credentials.iterdir():
            copy = Path(shutil.copy(each, path))
            copy.chmod(volume["secret"]["defaultMode"])
            shutil.chown(copy, group=pod["securityContext"]["fsGroup"])
        return path

    def root_for(self, pod, container):
        """A prefix for a command, which then has only the container's files, all read-only but
        for its volumes."""
        root = Path(tempfile.mkdtemp(dir=self.folder))
        root.chmod(0o755)
        shared = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr")
        mounts = [(each, each, "ro") for each in shared if Path(each).exists()]
        mounts.append((TOWPATH.parent, "/program", "ro"))
        for each in container["volumeMounts"]:
            mode = "ro" if each.get("readOnly") else "rw"
            mounts.append((self.source_of(pod, each), each["mountPath"], mode))
        script = [["mount", "--bind", "-o", "ro", root, root]]
        for source, target, mode in mounts:
            (root / target[1:]).mkdir(parents=True)
            script.append(["mount", "--rbind", "-o", mode, source, root / target[1:]])
        return (*after_mounting("\n".join(shlex.join(map(str, x)) for x in script)), "chroot", root)

    def command(self, pod, container, *instead):
        context = pod["securityContext"] | container.get("securityContext", {})
        added = "".join(f",+{x.lower()}" for x in context.get("capabilities", {}).get("add", []))
        groups = ",".join(map(str, [context["fsGroup"], *context.get("supplementalGroups", [])]))
        user = (f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}")
        user += (f"--groups={groups}", f"--bounding-set=-all{added}", "--no-new-privs")
        variables = {"PATH": "/program:/usr/bin:/bin"}
        for each in container.get("envFrom", []):
            variables |= SECRETS[each["secretRef"]["name"]]
        variables |= {x["name"]: x.get("value", self.address) for x in container.get("env", [])}
        words = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], "$"), each)
            for each in instead or container["command"] + container.get("args", [])
        ]
        return (
            *(*self.machine.prefix, *self.names.prefix, *self.root_for(pod, container)),
            *("setpriv", *user, "env", "-i", *map("=".join, variables.items()), *words),
        )

    def start(self, pod, cleanup):
        run(*self.command(pod, pod["initContainers"][0]))
        node = cleanup.enter_context(Process(*self.command(pod, pod["containers"][0])))
        assert node.process.stdout.readline().startswith("ready"), node.log()
        return node

    def probe(self, pod, name):
        container = pod["containers"][0]
        wanted = container[name]["httpGet"]
        (port,) = (x["containerPort"] for x in container["ports"] if x["name"] == wanted["port"])
        return get(f"http://{self.machine.host}:{port}{wanted['path']}")[0]

    def status(self, pod, *flags):
        """As `kubectl exec` would get it."""
        asking = ("towpath", "status", "--json", *flags)
        return json.loads(run(*self.command(pod, pod["containers"][0], *asking)))


@pytest.fixture
def hosts(tmp_path, cleanup):
    names, credentials = Hosts(tmp_path), tmp_path / "credentials"
    run(TOWPATH, "credentials", "create", credentials)
    return [Host(each, tmp_path, names, credentials) for each in cleanup.enter_context(machines(2))]


def stop(node):
    node.process.terminate()
    assert node.process.wait() == 0, node.log()


def test_the_default_pods_join_pass_their_probes_and_serve_the_docs_engine(hosts, cleanup):
    pod = pod_of(render("--set", "memory=32Mi"))
    hosts[0].names.set(**{"towpath.default.svc": [each.address for each in hosts]})
    nodes = [each.start(pod, cleanup) for each in hosts]
    for name in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert [each.probe(pod, name) for each in hosts] == [200, 200]
    members = hosts[1].status(pod)["members"]
    assert sorted(x["address"] for x in members) == [f"{each.address}:7411" for each in hosts]
    assert [each["warnings"] for each in members] == [[], []]

    engine = parse(block_with("kind: Pod"))["Pod"]["spec"]
    assert "all checked" in run(*hosts[0].command(engine, engine["containers"][0]))
    status = hosts[0].status(pod)
    assert {each["transport"] for each in status["traffic"] if each["bytes"]} == {"shm"}
    stop(nodes[0])
    assert hosts[1].status(pod)["tiers"][0]["blocks"] > 0.9 * status["tiers"][0]["blocks"] > 0
    assert all("level" in json.loads(line) for line in nodes[0].log().splitlines())

    del engine["securityContext"]["supplementalGroups"]
    outsider = hosts[1].command(engine, engine["containers"][0])
    assert "Permission denied" in subprocess.run(outsider, capture_output=True, text=True).stderr


def test_pods_with_all_options_get_their_tiers_and_keep_their_disks(hosts, cleanup):
    for at, each in enumerate(hosts):
        each.address = f"fd77::{at + 10}"
        ip(f"-n {each.machine.name} address add {each.address}/64 dev eth0 nodad")
    hosts[0].names.set(**{"towpath.default.svc": [each.address for each in hosts]})
    s3 = cleanup.enter_context(S3OnTheSwitch())
    endpoint = f"http://{OWN_HOST}:{s3.server_port}"
    small = f"--set=memory=8Mi,disk.size=64Mi,s3.size=64Mi,s3.endpoint={endpoint}"
    pod = pod_of(render(*ALL_OPTIONS, small))
    nodes = [each.start(pod, cleanup) for each in hosts]
    status = hosts[1].status(pod, "--node", "[::1]:7411")
    assert [each["address"] for each in status["members"]] == ["[fd77::11]:7411", "[fd77::10]:7411"]
    assert [(x["name"], x.get("problem", "")) for x in status["tiers"]] == [
        (name, "") for name in ("memory", "disk", "s3")
    ]
    assert status["policy"] == "lru" and s3.requests[0].region == "eu-west-1"
    arguments = Path(f"/proc/{nodes[0].pid}/cmdline").read_text().split("\0")
    assert "--quota=memory.tenants.team.a, $(POD_IP)=4Mi" in arguments
    assert "CapEff:\t0000000000004000" in Path(f"/proc/{nodes[0].pid}/status").read_text()
    assert list((hosts[0].folder / "mnt/nvme 1/towpath.default").iterdir())

    # Without RDMA the node has another user, who must get the files and sockets of a killed one.
    nodes[0].kill()
    pod = pod_of(render(*ALL_OPTIONS, small, "--set=rdma.enabled=false"))
    hosts[0].start(pod, cleanup)
    assert hosts[0].status(pod, "--node", "[::1]:7411")["tiers"][1]["problem"] == ""
