"""The portable wheels, each in a clean environment. `scripts/wheel` runs these tests."""

import functools

import pytest
from processes import ROOT, run

TOOLCHAIN = ROOT / "build/toolchain"


class Environment:
    def __init__(self, folder, version):
        run(TOOLCHAIN / f"python{version}/bin/python", "-m", "venv", folder)
        self.folder, self.python = folder, folder / "bin/python"
        self.package = folder / f"lib/python{version}/site-packages/towpath"
        self.program = self.package / "towpath"

    def install(self, *packages):
        run(self.python, "-m", "pip", "install", *packages)

    def install_wheel(self):
        self.install("--no-index", "--find-links", ROOT / "build/wheelhouse", "towpath")
        return self


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    return lambda version: Environment(tmp_path_factory.mktemp("env"), version)


@pytest.fixture(scope="session")
def shared(fresh):
    return functools.cache(lambda version: fresh(version).install_wheel())


@pytest.fixture(params=["3.11", "3.12", "3.13"])
def each_python(request, shared):
    return shared(request.param)


@pytest.fixture(params=["3.11", "3.12"])
def each_wheel(request, shared):
    return shared(request.param)
