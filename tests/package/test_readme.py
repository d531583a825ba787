"""The README's code blocks, in order, in a fresh Python environment."""

import sys

import pytest
from processes import BUILD, ROOT, run
from readme import blocks, paste


@pytest.mark.skipif(BUILD != ROOT / "build/release", reason="the README uses the release build")
@pytest.mark.timeout(1200)
def test_every_block_runs_as_pasted(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    for language, code in blocks("package"):
        # The linter reads the usual folder, which pip's isolated build would spoil.
        paste(language, code, tmp_path / "env/bin", SKBUILD_BUILD_DIR="build/readme")


def test_the_first_screen_has_the_commands_to_start_with():
    first_screen = (ROOT / "README.md").read_text().splitlines()[:30]
    for command in ("scripts/run", "scripts/test", "pip install"):
        assert any(line.startswith(command) for line in first_screen), command
