"""The manual as a newcomer follows it. Its blocks share port 7411, so they share one file too."""

import re

import pytest
from manual import BLOCK, INTERPRETERS, PAGES, README, blocks, blocks_of, for_each, paste
from processes import BUILD, ROOT

needs_release = pytest.mark.skipif(
    BUILD != ROOT / "build/release", reason="the manual uses the release build"
)


@needs_release
@pytest.mark.timeout(1200)
def test_the_readmes_blocks_run_in_order_in_the_environment_that_it_makes(tmp_path):
    environment = tmp_path / "env"
    for block in blocks("package"):
        if block.page == README.name:
            moved = block._replace(code=block.code.replace("~/towpath-env", str(environment)))
            # The linter reads the usual folder, which pip's isolated build would spoil.
            paste(moved, environment / "bin", SKBUILD_BUILD_DIR="build/readme")
    assert (environment / "bin/towpath").exists()


def test_the_first_screen_has_the_commands_to_start_with():
    first_screen = README.read_text().splitlines()[:30]
    for command in ("scripts/run", "scripts/test", "pip install"):
        assert any(line.startswith(command) for line in first_screen), command


def test_each_page_opens_with_its_task_and_a_block_to_paste():
    for page in PAGES:
        if page.name != "glossary.md":
            opening = re.match(r"# .+\n\n(?:(?!```)[^#|\n].*\n)+\n```", page.read_text())
            assert opening, f"{page.name} needs one paragraph and then a block, after its title"
            assert blocks_of(page)[0].language in INTERPRETERS, page.name


@needs_release
@for_each([each for each in blocks("package") if each.page != README.name])
def test_a_pages_block_runs_as_pasted(block):
    assert paste(block)


def test_the_readme_lists_every_page():
    for page in PAGES:
        assert f"]({page.relative_to(ROOT)})" in README.read_text()


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    for page in [README, *PAGES]:
        prose = BLOCK.sub("", page.read_text())
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
