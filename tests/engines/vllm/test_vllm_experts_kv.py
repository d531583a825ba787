"""Remote experts together with the KV connector."""

import pytest
from processes import wait_until
from test_vllm_check import check
from vllm_engines import BLOCK, Engine, prompt
from vllm_hosts import Hosts, moe_checkpoint
from vllm_models import with_tokenizer
from vllm_servers import as_flags

pytestmark = pytest.mark.timeout(900)

INT4 = ["--experts-quantize", "int4"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return with_tokenizer(moe_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen2_moe"))


@pytest.mark.parametrize("settings", [{}, {"revision": "v1"}], ids=["fingerprint", "revision"])
def test_keys_cover_what_the_hosts_compute_and_not_where(qwen, store, tmp_path, settings):
    def start(hosts, **own):
        return Engine(qwen, store, settings=settings, additional_config=hosts.config(**own))

    with Hosts(tmp_path, qwen) as hosts, start(hosts) as engine:
        exact = store.fill(engine, prompt(0))
    with Hosts(tmp_path, qwen, [], []) as hosts, start(hosts, timeout=20) as engine:
        again = engine(prompt(0))
        assert (again, again.cached) == (exact, 3 * BLOCK)
    with Hosts(tmp_path, qwen, INT4) as hosts, start(hosts) as engine:
        assert store.fill(engine, prompt(0)) != exact


@pytest.mark.parametrize("ranks", [1, 2])
def test_keys_follow_a_host_that_comes_back_quantised(qwen, store, tmp_path, ranks):
    def hits(engine, tokens):
        return engine(tokens).cached == 3 * BLOCK

    options = {"tensor_parallel_size": ranks}
    with (
        Hosts(tmp_path, qwen) as hosts,
        Engine(qwen, store, additional_config=hosts.config(), **options) as engine,
    ):
        exact = store.fill(engine, prompt(0))
        hosts.restart(0, *INT4)
        # Nothing tells the engine, not even a reset of its cache.
        engine(prompt(1), forget=False)
        rounded = engine(prompt(0))
        assert rounded != exact and rounded.cached == 0
        wait_until(lambda: hits(engine, prompt(0)))
        assert engine(prompt(0)) == rounded
        hosts.restart(0)
        unsaved = engine(prompt(1), forget=False, salt="other")
        assert engine(prompt(1)) == unsaved
        again = engine(prompt(0))
        assert (again, again.cached) == (exact, 3 * BLOCK)


def test_the_check_passes_with_remote_experts(qwen, tmp_path):
    with Hosts(tmp_path, qwen) as hosts:
        flags = as_flags(dtype="float32", max_model_len=384, additional_config=hosts.config())
        done = check(qwen, *flags)
        assert done.returncode == 0 and hosts.rows() > 0, done.stdout + done.stderr
