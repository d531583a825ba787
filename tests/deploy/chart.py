"""The chart's objects, with no cluster."""

import json
from pathlib import Path

from processes import run
from tools import CHART

ALL_OPTIONS = ("--values", Path(__file__).with_name("all_options.yaml"))


def parse(manifests):
    """The objects by their kinds. kubectl only turns the YAML into JSON here."""
    convert = ("kubectl", "patch", "--local", "--type=merge", "--patch={}", "-f", "-", "-o", "json")
    text, found = run(*convert, input=manifests), {}
    while text := text.strip():
        each, end = json.JSONDecoder().raw_decode(text)
        found[each["kind"]], text = each, text[end:]
    return found


def render(*flags, release="towpath"):
    return parse(run("helm", "template", release, CHART, *flags))


def pod_of(objects):
    return objects["DaemonSet"]["spec"]["template"]["spec"]
