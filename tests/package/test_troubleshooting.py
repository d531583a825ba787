"""The page of symptoms must quote messages that Towpath really gives."""

import re

from processes import ROOT

# These come from the C library, curl or the server.
FOREIGN = {"Too many open files", "File too large", "certificate problem"}
FOLDERS = "actors cli client control core experts kv node python relay transports"


def test_each_quoted_message_is_in_the_source():
    files = [path for name in FOLDERS.split() for path in (ROOT / name).rglob("*.[chp][py]*")]
    source = " ".join(path.read_text() for path in files if path.suffix != ".pyc")
    # A long message is written as several literals.
    source = re.sub(r'"\s+f?"', "", source)
    page = (ROOT / "docs/troubleshooting.md").read_text()
    symptoms = [line.split("|")[1] for line in page.splitlines() if line.startswith("| ")]
    quotes = [quote for cell in symptoms for quote in re.findall("`([^`]+)`", cell)]
    pieces = [each.strip() for quote in quotes for each in re.split(r'\b[A-Z]+\b|[():"]', quote)]
    assert len(quotes) > 50
    assert [each for each in pieces if each not in source and each not in FOREIGN] == []
