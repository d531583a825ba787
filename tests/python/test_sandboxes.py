"""A relay under a seccomp profile, such as Docker's on an old kernel."""

import sys

import pytest
from forbid import forbidding
from processes import ROOT, run


@pytest.mark.parametrize("refusal", ["EPERM", "ENOSYS"])
def test_a_relay_works_where_no_process_may_read_another(refusal):
    calls = dict.fromkeys(("process_vm_readv", "pidfd_open", "pidfd_getfd", "mbind"), refusal)
    output = run(*forbidding(**calls), sys.executable, ROOT / "examples/relay_stages.py")
    assert "sum of the features: 1.048576e+06" in output
