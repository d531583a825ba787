"""What a call does with the engine's thread and its OpenMP team while the hosts compute."""

import os
import sys

import pytest
import torch
import towpath
from processes import Process, wait_until
from vllm_hosts import Hosts, moe_checkpoint

CALLER = """
import os, sys
os.environ.update(OMP_NUM_THREADS="2", GOMP_SPINCOUNT="infinite")
import torch, towpath
experts = towpath.Experts(sys.argv[1], credentials=sys.argv[2])
x, ids = torch.ones(1, 128), torch.zeros(1, 1, dtype=int)
def meanwhile():
    print(int(torch.ones(1 << 20).sum()), flush=True)
print("connected", flush=True)
input()
experts._forward(0, x, ids, ids + 1.0, x, 60, None, meanwhile, True)
print(int(torch.ones(1 << 21).sum()), flush=True)
"""


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path, moe_checkpoint(tmp_path / "model", "granitemoe")) as made:
        yield made


def test_an_error_in_the_engines_own_work_ends_only_that_call(hosts):
    x, ids, runs = torch.ones(1, 128), torch.zeros(1, 1, dtype=int), []
    out, again = torch.zeros(1, 128), torch.zeros(1, 128)
    with towpath.Experts(hosts.nodes[0].address, credentials=hosts.credentials) as experts:
        with pytest.raises(ZeroDivisionError):
            experts._forward(0, x, ids, ids + 1.0, out, 30, None, lambda: 1 / 0)
        experts._forward(0, x, ids, ids + 1.0, out, 30, None, lambda: runs.append("sent"))
        experts.forward(0, x, ids, ids + 1.0, again)
        assert out.any() and torch.equal(out, again)
        experts._forward(0, x, ids - 1, ids + 1.0, out, 30, None, lambda: runs.append("none"))
    assert runs == ["sent", "none"] and not out.any()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="OpenMP does not spin on one core")
def test_openmp_leaves_its_cores_to_the_hosts(hosts):
    (host,) = hosts.nodes
    with Process(sys.executable, "-c", CALLER, host.address, hosts.credentials) as caller:
        assert caller.process.stdout.readline() == "connected\n", caller.log()
        host.freeze()
        print(file=caller.process.stdin, flush=True)
        assert int(caller.process.stdout.readline()) == 1 << 20
        wait_until(lambda: not caller.wakeups()[1])
        host.thaw()
        assert int(caller.process.stdout.readline()) == 1 << 21
