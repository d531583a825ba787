"""Today's connector beside the last release's. `scripts/test compatibility` builds that."""

import pytest
from processes import ROOT
from vllm_engines import BLOCK, Engine, prompt

RELEASE = ROOT / "build/releases" / (ROOT / "tests/compatibility/release").read_text().strip()
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (RELEASE / "built").exists(), reason="the last release is not built"),
]


def package_folder(_):
    import towpath

    return towpath.__file__


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_each_hits_what_the_other_stored_for_a_dense_model(store, llama, source):
    model = llama if source == "folder" else HUB_MODEL
    released = {"PYTHONPATH": str(RELEASE / "site-packages")}
    with Engine(model, store, environment=released) as old, Engine(model, store) as new:
        assert str(RELEASE) in old.run(package_folder)
        assert str(RELEASE) not in new.run(package_folder)
        for seed, (writer, reader) in enumerate([(old, new), (new, old)]):
            stored = store.fill(writer, prompt(seed), salt="tenant")
            again = reader(prompt(seed), salt="tenant")
            assert (again, again.cached) == (stored, 3 * BLOCK)
            handoff = writer(prompt(2 + seed), tokens=1, handoff={"do_remote_decode": True}).handoff
            del handoff["remote_prefill_cached_tokens"]
            assert reader(prompt(2 + seed), handoff=handoff).cached == 3 * BLOCK
