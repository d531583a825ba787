"""`python -m towpath.vllm check`, on layouts that are read rightly and wrongly."""

import subprocess
import sys

import pytest
from vllm_models import hybrid
from vllm_servers import as_flags

pytestmark = pytest.mark.timeout(900)

# Each describes only a part of every page. Those bytes come back intact, so checksums pass.
MISREADINGS = {
    "dense": ("by_head", "each[:, :, :, : each.shape[-1] // 2]"),
    "Qwen3.5": ("opaque", "each[..., :-32768] if each.shape[-2] == 1 else each"),
}
PLANTED = """
import runpy
from towpath.vllm import _pages
right = _pages.{0}
_pages.{0} = lambda caches, *rest: right({{name: {1} for name, each in caches.items()}}, *rest)
runpy.run_module("towpath.vllm", run_name="__main__")
"""


def check(*words, program=("-m", "towpath.vllm")):
    command = [sys.executable, *program, "check", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("family", MISREADINGS)
def test_it_passes_a_right_layout_and_catches_a_planted_one(llama, tmp_path, family):
    model, dtype = (llama, "float32") if family == "dense" else hybrid(tmp_path / "model", family)
    flags = as_flags(dtype=dtype, max_model_len=384, port=8000)
    right = check(model, *flags)
    assert right.returncode == 0, right.stdout + right.stderr
    assert right.stdout.splitlines()[-1].startswith("RIGHT: ") and " ms." in right.stdout
    wrong = check(model, *flags, program=["-c", PLANTED.format(*MISREADINGS[family])])
    assert wrong.returncode == 1, wrong.stdout + wrong.stderr
    assert wrong.stdout.splitlines()[-1].startswith("WRONG: ")


def test_it_does_not_pass_what_it_could_not_try(llama, store):
    store.node.kill()
    done = check(llama, *as_flags(max_model_len=384, kv_transfer_config=store.connector()))
    assert done.returncode == 3, done.stdout + done.stderr
    assert "UNKNOWN: there was no hit" in done.stdout and store.node.address in done.stderr


def test_it_needs_a_model():
    done = check("--enforce-eager")
    assert done.returncode == 2 and "name the MODEL" in done.stderr
