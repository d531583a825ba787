"""The extras agree with the versions that the engines' suites install, and with the manual."""

import itertools
import re
import tomllib

from packaging.requirements import Requirement
from processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]


def test_each_engine_is_bounded_on_both_sides_around_the_tested_version():
    for extra, wanted in EXTRAS.items():
        suite = "foreign_relays" if extra in ("mooncake", "nixl") else extra.replace("-", "_")
        pins = "".join(each.read_text() for each in ROOT.glob(f"tests/engines/{suite}/*.txt"))
        for each in map(Requirement, wanted):
            assert {bound.operator for bound in each.specifier} == {">=", "<"}, each
            assert re.search(rf"^{each.name}(-cpu)?==(.*)", pins, re.M)[2] in each.specifier


def test_the_manual_names_the_conflicts_that_are_declared():
    declared = {
        (one["extra"], other["extra"])
        for group in PROJECT["tool"]["uv"]["conflicts"]
        for one, other in itertools.permutations(group, 2)
    }
    section = (ROOT / "docs/install.md").read_text().split("## Extras")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\S+)` \|[^|]*\|([^|]*)\|", section, re.M))
    assert rows.keys() == EXTRAS.keys()
    assert {(one, x) for one in rows for x in re.findall(r"`(\S+)`", rows[one])} == declared
