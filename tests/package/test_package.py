"""The installed package, the layers, and the code in the docs."""

import json
import re
import shlex
import subprocess

import pytest
from installed import run_examples
from processes import BUILD, ROOT, SANITIZED, run


@pytest.mark.skipif(SANITIZED, reason="the package is tested in the release build")
def test_programs_outside_the_tree_build_against_the_installed_package(tmp_path):
    prefix = run_examples(ROOT / "examples", tmp_path)
    assert run(prefix / "bin/towpath", "--version").startswith("towpath ")

    include = prefix / "include"
    for header in include.rglob("*.hpp"):
        for needed in re.findall(r"#include <(towpath/.*)>", header.read_text()):
            assert (include / needed).exists(), f"{header} includes an internal header"
    for_actors = {"kv_actors.hpp", "remote_node.hpp", "spawn_relay.hpp"}
    plain = [each for each in include.glob("towpath/client/*") if each.name not in for_actors]
    assert "/caf/" not in run("c++", "-std=c++20", "-M", "-I", include, *plain)


def test_a_layer_cannot_include_one_below_it():
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    words = shlex.split(
        next(each for each in commands if each["file"].endswith("kv/protocol.cpp"))["command"]
    )
    preprocess = [
        words[0],
        "-std=c++20",
        "-E",
        "-xc++",
        "-",
        *(word for word in words if word.startswith("-I")),
    ]

    def compiles(header):
        text = f"#include <towpath/{header}>"
        return (
            subprocess.run(preprocess, input=text, capture_output=True, text=True).returncode == 0
        )

    assert compiles("core/error.hpp")
    assert not compiles("node/node_config.hpp")


def test_the_excerpts_in_the_manual_come_from_the_examples():
    examples = {
        line.strip()
        for file in (ROOT / "examples").glob("*.*")
        for line in file.read_text().splitlines()
    }
    blocks = [
        block
        for page in ROOT.glob("docs/*.md")
        for block in re.findall(r"```(?:cpp|python)\n(.*?)```", page.read_text(), re.S)
        # Whole programs are run instead.
        if not block.startswith("import ")
    ]
    assert blocks
    assert {line.strip() for block in blocks for line in block.splitlines()} <= examples
