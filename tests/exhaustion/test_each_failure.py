"""Makes the first, second and each further thread, descriptor, mapping and allocation fail."""

import contextlib
import itertools
import os
import random
import re
import subprocess
import tempfile
import urllib.request

import pytest
from checkpoints import Checkpoint
from processes import BUILD, TOWPATH, free_port

# A program makes tens of thousands of allocations, so the usual run takes a seeded sample of them.
SAMPLE = int(os.environ.get("TOWPATH_FAILURES", 6))
KINDS = ["thread", "descriptor", "mapping", "allocation"]
HANG = 60
NAMED_ERROR = re.compile(r"^(error|[a-z_]+): \S", re.MULTILINE)


def environment(kind=None, number=0, how="once", patience=20):
    failing = {"FAIL": f"{kind} {number} {how}", "LD_PRELOAD": BUILD / "bin/libfailing_calls.so"}
    # After a shortage that has passed, the same object must work again.
    return {**os.environ, **(failing if kind else {}), "PATIENCE": str(patience * (how == "once"))}


def use(*arguments, **shortage):
    return subprocess.run(
        [BUILD / "bin/short_user", *map(str, arguments)],
        env=environment(**shortage),
        capture_output=True,
        text=True,
        timeout=HANG,
    )


def try_each(kind, run):
    """`run` takes the number of the call that fails, and says whether the program made so many."""
    if kind != "allocation" or SAMPLE == 0:
        reached = next(number for number in itertools.count(1) if not run(number))
    else:
        reached = next(2**power for power in itertools.count() if not run(2**power))
        for number in random.Random(kind).sample(range(1, reached), min(SAMPLE, reached - 1)):
            run(number)
    assert reached > 1 or kind == "mapping", "nothing was made to fail"


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint().save(tmp_path / "model")


@pytest.mark.parametrize("how", ["once", "onward"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "user", ["relay shm", "relay tcp", "cache shm", "cache tcp", "embedded", "router tcp"]
)
def test_a_users_program_gets_an_error_or_success(
    user, kind, how, start_node, checkpoint, tmp_path
):
    what, *transport = user.split()
    node = start_node("--experts", checkpoint)

    def run(number):
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            where = {"relay": [], "embedded": [folder]}.get(what, [node.address])
            done = use(what, *where, *transport, kind=kind, number=number, how=how)
        case = f"{kind} {number}: status {done.returncode}\n{done.stderr}"
        if done.returncode != 0:
            assert done.returncode == 3 and NAMED_ERROR.search(done.stderr), case
            assert how == "onward" or "bad_alloc" in done.stderr, case
        return "injected" in done.stdout

    try_each(kind, run)


@pytest.mark.parametrize("how", ["once", "onward"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_node_says_why_it_cannot_start_or_serves_on(kind, how, checkpoint, tmp_path):
    def run(number):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=tmp_path))
            log = stack.enter_context(tempfile.TemporaryFile("a+"))
            http = f"127.0.0.1:{free_port()}"
            flags = ["--listen", "127.0.0.1:0", "--memory", "1MiB", "--http", http]
            flags += ["--disk", folder, "--disk-size", "1MiB", "--experts", checkpoint]
            node = subprocess.Popen(
                [TOWPATH, "serve", *flags],
                env=environment(kind, number, how),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            stack.enter_context(node)
            stack.callback(node.kill)

            def case(text=""):
                log.seek(0)
                return f"{kind} {number}: status {node.poll()}\n{log.read()}{text}"

            said = node.stdout.readline()
            if said == "injected\n":
                said += node.stdout.readline()
            if "ready" not in said:
                assert node.wait(HANG) in (1, 2) and "error: " in case(), case()
                return True
            for what, transport in [("cache", "shm"), ("cache", "tcp"), ("router", "shm")]:
                done = use(what, said.split()[-1], transport, how=how)
                assert done.returncode in ((0,) if how == "once" else (0, 3)), case(done.stderr)
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://{http}/metrics", timeout=1).close()
            node.terminate()
            assert node.wait(HANG) == 0, case()
            return "injected" in said + node.stdout.read()

    try_each(kind, run)
