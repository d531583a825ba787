"""Building from source on systems that lack something, or have another CUDA."""

import os
import re
import shutil
import subprocess

import pytest
from processes import BUILD, ROOT, run

CUDA_12 = ROOT / "build/toolchain/cuda"

pytestmark = pytest.mark.skipif(BUILD.name != "release", reason="one preset is enough")
needs_cuda_12 = pytest.mark.skipif(not CUDA_12.exists(), reason="conda-forge's nvcc 12 is absent")


@pytest.fixture
def configure(tmp_path):
    def call(*flags):
        command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-GNinja", "-DTOWPATH_TESTS=OFF"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
        return done.returncode, " ".join(done.stderr.split())

    return call


def generations(image):
    return re.findall(r"sm_(\d+)\.cubin", run(CUDA_12 / "bin/cuobjdump", "-lelf", image))


@needs_cuda_12
def test_cuda_12_builds_the_kernels_and_the_calls_into_the_driver(configure, tmp_path):
    assert configure(f"-DCUDAToolkit_ROOT={CUDA_12}", "-DTOWPATH_WERROR=ON") == (0, "")
    run("cmake", "--build", tmp_path / "build", "--target", "towpath_core")
    assert generations(tmp_path / "build/core/kernels.fatbin") == ["70", "80", "90", "100", "120"]


@needs_cuda_12
def test_a_toolkit_that_cannot_build_the_kernels_costs_only_the_gpu_backends(configure, tmp_path):
    """As when the system's compiler is too new for it."""
    (host := tmp_path / "c++").write_text("#!/bin/sh\necho unsupported GNU version >&2; exit 1\n")
    host.chmod(0o755)
    flags = [f"-DCUDAToolkit_ROOT={CUDA_12}", f"-DCMAKE_CUDA_HOST_COMPILER={host}"]
    status, said = configure(*flags)
    assert status == 0
    assert "Building without the GPU backends: nvcc 12." in said and "unsupported GNU" in said
    reason = "core/CMakeFiles/towpath_core.dir/gpu/no_cuda.cpp.o"
    run("cmake", "--build", tmp_path / "build", "--target", reason)
    assert b"could not compile the kernels" in (tmp_path / "build" / reason).read_bytes()
    # With warnings as errors, a mistake in a kernel must not pass as a bad toolkit.
    assert configure(*flags, "-DTOWPATH_WERROR=ON")[0] != 0


def test_one_message_names_all_that_is_missing(configure):
    status, said = configure(*(f"-DCMAKE_DISABLE_FIND_PACKAGE_{x}=ON" for x in ("uring", "CLI11")))
    assert status != 0
    assert "liburing (liburing-dev) CLI11 (libcli11-dev) The portable wheel" in said


def test_cafs_source_is_refused_unless_it_has_the_pinned_hash(configure, tmp_path):
    (headers := tmp_path / "include/caf").mkdir(parents=True)
    (headers / "config.hpp").write_text("#define CAF_VERSION 10002\n")
    (tmp_path / "actor-framework_0.17.6.orig.tar.gz").write_text("something else")
    status, said = configure(f"-DCAF_INCLUDE_DIR={headers.parent}", f"-DTOWPATH_SOURCES={tmp_path}")
    assert status != 0 and "has the SHA-256" in said and "and not e2bf5bd2" in said


def test_the_script_names_the_programs_that_another_system_lacks(tmp_path):
    for program in ("bash", "dirname", "c++", "flock", "grep", "sort"):
        (tmp_path / program).symlink_to(shutil.which(program))
    variables = os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([ROOT / "scripts/run"], env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "not on PATH: cmake ninja;" in done.stderr
    for program in ("cmake", "ninja"):
        (tmp_path / program).write_text("#!/bin/sh\necho cmake version 3.22.1\n")
        (tmp_path / program).chmod(0o755)
    done = subprocess.run([ROOT / "scripts/run"], env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "CMake 3.25 or later, and this is 3.22.1" in done.stderr
