"""The last release's relays have version 1, and today's have version 2. Each refuses the other."""

import numpy as np
import pytest
import towpath
from foreign_stage import BYTES, WORDS
from processes import ROOT

RELEASE = ROOT / "build/releases" / (ROOT / "tests/compatibility/release").read_text().strip()
pytestmark = pytest.mark.skipif(
    not (RELEASE / "built").exists(), reason="scripts/test compatibility builds the last release"
)


@pytest.fixture
def old(there):
    return there(prefix=("env", f"PYTHONPATH={RELEASE / 'site-packages'}"))


def test_its_metadata_is_refused_with_both_versions(here, old, kind):
    with pytest.raises(towpath.Error, match=f"{kind} relay of version 1, .* version 2") as refused:
        here().get(old("put", WORDS), np.zeros(WORDS, np.uint64))
    assert refused.value.code == "protocol"


def test_it_refuses_todays_metadata_and_the_put_lives_on(here, old, kind):
    relay = here()
    put = relay.put(BYTES)
    with pytest.raises(towpath.InvalidArgument, match=f"not from a put of the type {kind}"):
        old("get", put.metadata)
    relay.get(put.metadata, bytearray(BYTES))
    put.wait()


def test_its_receiver_fails_at_once_where_a_sender_has_been_upgraded(here, old):
    relay = here()
    put = relay.put(BYTES)
    with pytest.raises(towpath.PeerLost):
        old("get", old("put", WORDS) | {"address": put.metadata["address"]})
    relay.get(put.metadata, bytearray(BYTES))


def test_todays_receiver_fails_where_a_sender_has_been_downgraded(here, there):
    with here() as earlier:
        put = earlier.put(BYTES)
        metadata = put.metadata
        put.cancel()
    there(prefix=("env", f"PYTHONPATH={RELEASE / 'site-packages'}"), listen=metadata["address"])
    with pytest.raises(towpath.Error, match=metadata["address"]):
        here().get(metadata, bytearray(BYTES), timeout=10)
