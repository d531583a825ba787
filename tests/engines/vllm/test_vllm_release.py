"""Today's connector beside the last release's. `scripts/test compatibility` builds that."""

import pytest
import transformers
from processes import ROOT, wait_until
from vllm_engines import BLOCK, Engine, prompt
from vllm_models import SMALL, checkpoint

RELEASE = ROOT / "build/releases" / (ROOT / "tests/compatibility/release").read_text().strip()
RELEASED = {"PYTHONPATH": str(RELEASE / "site-packages")}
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
    with Engine(model, store, environment=RELEASED) as old, Engine(model, store) as new:
        assert str(RELEASE) in old.run(package_folder)
        assert str(RELEASE) not in new.run(package_folder)
        for seed, (writer, reader) in enumerate([(old, new), (new, old)]):
            stored = store.fill(writer, prompt(seed), salt="tenant")
            again = reader(prompt(seed), salt="tenant")
            assert (again, again.cached) == (stored, 3 * BLOCK)
            handoff = writer(prompt(2 + seed), tokens=1, handoff={"do_remote_decode": True}).handoff
            del handoff["remote_prefill_cached_tokens"]
            assert reader(prompt(2 + seed), handoff=handoff).cached == 3 * BLOCK


def test_blocks_with_a_copy_of_a_head_for_each_rank_hit_and_are_saved_anew(store, tmp_path):
    config = transformers.LlamaConfig(**SMALL | {"num_key_value_heads": 1})
    model, named = checkpoint(tmp_path / "model", config), {"revision": "v1"}
    with Engine(model, store, settings=named, environment=RELEASED, tensor_parallel_size=2) as old:
        assert str(RELEASE) in old.run(package_folder)
        stored = store.fill(old, prompt(0))
    # An engine of one rank can find only what the one of two ranks has saved anew.
    for ranks in (2, 1):
        with Engine(model, store, settings=named, tensor_parallel_size=ranks) as new:
            again = new(prompt(0))
            assert (again, again.cached) == (stored, 3 * BLOCK)
            wait_until(lambda: store.blocks() == 6)
