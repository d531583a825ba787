"""The programs that scripts/test installs for these tests, and the docs' code blocks."""

import os
import re
import shutil
import urllib.error
import urllib.request

import pytest
from namespaces import can_make_namespaces
from processes import ROOT, TOWPATH

CHART = ROOT / "deploy/helm/towpath"
TOOLCHAIN = ROOT / "build/toolchain"
FOLDERS = [TOWPATH.parent, TOOLCHAIN / "kubernetes/bin", TOOLCHAIN / "prometheus/usr/bin"]
PATH = ":".join([*map(str, FOLDERS), os.environ["PATH"], "/usr/sbin"])

needs_namespaces = pytest.mark.skipif(
    not can_make_namespaces(), reason="this user cannot make namespaces"
)


def needs(*programs):
    missing = [each for each in programs if not shutil.which(each, path=PATH)]
    return pytest.mark.skipif(bool(missing), reason=f"it needs {', '.join(missing)}")


def block_with(words):
    """The one code block of docs/deployment.md that has these words."""
    page = (ROOT / "docs/deployment.md").read_text()
    (found,) = (x for x in re.findall(r"^```\w+\n(.*?)^```", page, re.S | re.M) if words in x)
    return found


def get(url):
    """The status and the body, or no status if nothing listens there."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=20) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()
    except OSError as problem:
        return None, str(problem)
