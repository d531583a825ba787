"""The relay types `nixl` and `mooncake` without their libraries. tests/engines has the rest."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import towpath
from towpath import backends


def run(code, folder):
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)


@pytest.fixture(params=["nixl", "mooncake"])
def missing(request):
    if find_spec(request.param):
        pytest.skip(f"{request.param} is installed")
    return request.param


def test_a_missing_library_is_the_listed_reason_and_the_error(missing):
    (listed,) = [each for each in backends.list_backends("relay") if each.name == missing]
    assert not listed.available
    assert missing in listed.reason and "not installed" in listed.reason
    with pytest.raises(towpath.NoCapableBackend, match=listed.reason):
        towpath.create_relay(missing)


def test_a_folder_of_that_name_is_no_library(missing, tmp_path):
    (tmp_path / missing).mkdir()
    assert "not installed" in run(
        f"import towpath; print([b for b in towpath.backends.list_backends() if {missing!r} in b])",
        tmp_path,
    )


def test_a_library_that_does_not_load_becomes_unavailable_with_its_error(missing, tmp_path):
    (tmp_path / f"{missing}.py").write_text("raise ImportError('libcudart.so is missing')")
    code = f"""
import pytest, towpath
with pytest.raises(towpath.NoCapableBackend, match="libcudart"):
    towpath.create_relay({missing!r})
print([b.reason for b in towpath.backends.list_backends() if b.name == {missing!r}])
"""
    assert "libcudart.so is missing" in run(code, tmp_path)


def test_importing_listing_and_auto_load_no_library(tmp_path):
    for name in ("nixl", "mooncake"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('it was imported')")
    code = """
import sys, towpath
towpath.backends.list_backends()
towpath.create_relay("auto", credits=1, slot_size_mb=1, nixl_backend="UCX").close()
print([name for name in sys.modules if name == "numpy" or "_foreign_relays." in name])
"""
    assert run(code, tmp_path) == "[]\n"
