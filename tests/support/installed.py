"""The C++ package, as a program outside the tree uses it."""

import shutil

from processes import BUILD, run


def run_examples(examples, folder, build=BUILD):
    """Installs `build`, moves it, and builds and runs the examples with it. Returns its prefix."""
    run("cmake", "--install", build, "--prefix", folder / "staged")
    prefix = (folder / "staged").rename(folder / "moved prefix")
    source = shutil.copytree(examples, folder / "source")
    run("cmake", "-S", source, "-B", folder / "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder / "build", "--parallel", "2")
    run("ctest", "--test-dir", folder / "build", "--no-tests=error")
    return prefix
