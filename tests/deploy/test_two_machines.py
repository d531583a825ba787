"""docs/two-machines.md, pasted into two shells behind firewalls that drop all else."""

import os
import re
import signal
import subprocess

import pytest
from checkpoints import Checkpoint
from manual import assert_shown
from namespaces import ip, machines
from processes import ROOT, Node, run
from tools import needs, needs_namespaces

pytestmark = [needs("ss"), needs_namespaces]

FIREWALL = """
table inet filter {
  chain input {
    type filter hook input priority filter; policy drop;
    iif lo accept
    ct state established,related accept
    meta l4proto tcp counter
  }
}
"""
STEP = re.compile(r"^```sh\n(# On (.*?)\n.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)
WHO = {"A": "A", "B": "B", "both": "AB", "A, and then on B": "AB"}
END = "the step has ended"


class Shell:
    def __init__(self, machine, home):
        home.mkdir()
        self.machine, self.home = machine, home
        self.process = subprocess.Popen(
            [*machine.prefix, "bash", "-e"],
            cwd=home,
            env=os.environ | {"HOME": str(home)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def close(self):
        with self.process:
            os.killpg(self.process.pid, signal.SIGKILL)

    def paste(self, code):
        print(f"{code}\necho {END}", file=self.process.stdin, flush=True)
        said = ""
        while (line := self.process.stdout.readline()) != f"{END}\n":
            assert line, f"{code} failed, and said:\n{said}"
            said += line
        return said.replace(str(self.home), "/home/you")


@pytest.fixture
def shells(tmp_path, cleanup):
    made = {}
    for number, each in enumerate(cleanup.enter_context(machines(2)), 1):
        ip(f"-n {each.name} address flush dev eth0")
        ip(f"-n {each.name} address add 10.0.0.{number}/24 dev eth0")
        firewall = [*each.prefix, "nft", "-f", "-"]
        tried = subprocess.run(firewall, input=FIREWALL, capture_output=True, text=True)
        if tried.returncode:
            pytest.skip(f"this kernel has no nftables: {tried.stderr}")
        made["AB"[number - 1]] = shell = Shell(each, tmp_path / each.name)
        cleanup.callback(shell.close)
    made["A"].paste(f'scp() {{ cp "$1" "$2" \'{made["B"].home}\'; }}')
    return made


def dropped(shell):
    """How many TCP packets have got as far as the firewall's policy."""
    rules = run(*shell.machine.prefix, "nft", "list", "ruleset")
    return int(re.search(r"counter packets (\d+)", rules)[1])


@needs("nft", "curl")
def test_each_step_prints_what_the_page_says_and_needs_no_other_port(shells):
    page = (ROOT / "docs/two-machines.md").read_text()
    steps = STEP.findall(page)
    assert len(steps) == page.count("```sh") > 8
    for code, who, promised in steps:
        for name in WHO[who]:
            assert_shown(shells[name].paste(code), promised)
    assert [dropped(each) for each in shells.values()] == [0, 0]

    knock = "curl -s --max-time 0.3 10.0.0.2:7418 || echo $?"
    assert shells["A"].paste(knock) == "28\n" and dropped(shells["B"]) > 0


def test_a_node_with_experts_listens_on_no_other_port(tmp_path, cleanup):
    (machine,) = cleanup.enter_context(machines(1))
    flags = ("--listen", "0.0.0.0:7411", "--http", "0.0.0.0:7412", "--data-port", 7413)
    experts = ("--experts", Checkpoint().save(tmp_path / "model"))
    cleanup.enter_context(Node(*flags, *experts, prefix=machine.prefix))
    sockets = run(*machine.prefix, "ss", "-Hltn").splitlines()
    ports = {int(line.split()[3].rsplit(":", 1)[1]) for line in sockets}
    # RDMA's side channels open only where there is a card.
    assert ports - {7415, 7417} == {7411, 7412, 7413, 7414, 7416}
