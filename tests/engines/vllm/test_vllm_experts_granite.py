"""A trained model in vLLM's real server, with its experts on two hosts."""

import concurrent.futures
import json
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from processes import ROOT, wait_until
from vllm_hosts import Hosts
from vllm_servers import Server

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 32


@pytest.fixture
def folder():
    try:
        patterns = ["*.json", "*.txt", "*.safetensors"]
        return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be had: {error}")


def memory(server, field):
    """Of all its processes. `VmHWM` is their peak, and counts the pages of files that they read."""
    total = 0
    for each in [server.process, *server.process.children(recursive=True)]:
        lines = Path(f"/proc/{each.pid}/status").read_text().splitlines()
        total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
    return total


@pytest.mark.timeout(1800)
def test_it_gives_the_local_tokens_in_less_memory_and_outlives_a_host(folder, tmp_path):
    text = (ROOT / "LICENSE").read_text()[:400]
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    flags = {"dtype": "float32", "max_model_len": 384}
    with Server(MODEL, None, **flags) as server:
        expected = server.wait_until_ready()(prompt, TOKENS)
        held, peak = memory(server, "RssAnon"), memory(server, "VmHWM")
    sizes = json.loads((folder / "config.json").read_text())
    layers, chosen = sizes["num_hidden_layers"], sizes["num_experts_per_tok"]
    experts = layers * sizes["num_local_experts"] * 3 * sizes["hidden_size"]
    experts *= sizes["intermediate_size"] * 4

    with (
        Hosts(tmp_path, folder, [], []) as hosts,
        Server(MODEL, None, additional_config=hosts.config(), **flags) as server,
    ):
        assert server.wait_until_ready()(prompt, TOKENS) == expected
        assert all(each["rows"] for each in hosts.stats()) and not server.lines("not known")
        saved = held - memory(server, "RssAnon")
        print(f"The experts have {experts >> 20} MiB, and the server is {saved >> 20} MiB smaller")
        assert saved > 0.98 * experts and peak - memory(server, "VmHWM") > 0.98 * experts

        victim, before = hosts.nodes[0], hosts.rows()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            asked = pool.submit(server, prompt, TOKENS, salt="again")
            wait_until(lambda: hosts.rows() > before + (len(prompt) + 2) * layers * chosen)
            victim.kill()
            assert not asked.done()
            assert asked.result() == expected
