"""The GPU bundle's `run`, with stand-ins for the programs that it starts."""

import subprocess
import sys

from processes import ROOT

SUITES = """#!/bin/sh
case $2 in
  gpu_copy_test) exit 3 ;;
  gpu_kv_test) echo SKIPPED a case: it cannot run ;;
  gpu_experts_test) sleep 600 ;;
esac
"""


def test_it_goes_on_after_any_failure_and_ends_with_a_table(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/gpu_tests").write_text(SUITES)
    (tmp_path / "bin/gpu_tests").chmod(0o755)

    def verdicts(*steps):
        command = [sys.executable, ROOT / "tests/gpu/run.py", "--build", tmp_path, *steps]
        done = subprocess.run([*command, "--step-seconds", "3"], capture_output=True, text=True)
        rows = done.stdout.rpartition("seconds  result\n")[2].splitlines()
        return done.returncode, [row.split(maxsplit=2)[2] for row in rows]

    assert verdicts("path") == (0, ["ok"])
    assert verdicts("libraries", "copy", "kv", "experts", "path") == (
        1,
        [
            f"FAILED: No such file or directory: {tmp_path}/bin/cuda_tests",
            "FAILED: status 3",
            "FAILED: something was skipped",
            "FAILED: it ran out of time",
            "ok",
        ],
    )
