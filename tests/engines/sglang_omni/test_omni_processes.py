"""Whole pipelines, whose stages sglang-omni spawns from its configuration."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from processes import Process, free_port

pytest.importorskip("sglang_omni.comm", reason="this sglang-omni has another configuration")

HERE = Path(__file__).parent
ANSWER = f"{sum(range(1_000_000))} from TowpathRelay to TowpathRelay"

# `python -m towpath.sglang_omni`, once the test's model is among the built-in ones.
SERVE = """
import runpy, omni_model
from sglang_omni.models.registry import PIPELINE_CONFIG_REGISTRY
PIPELINE_CONFIG_REGISTRY.configs["Sum"] = omni_model.SumConfig
runpy.run_module("towpath.sglang_omni", run_name="__main__", alter_sys=True)
"""


class Server(Process):
    def stop(self):
        self.process.terminate()
        self.process.communicate()


@pytest.fixture
def folder(monkeypatch):
    """Short enough for the paths of sockets."""
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with tempfile.TemporaryDirectory() as made:
        yield made


def test_one_line_puts_the_relay_into_a_program(folder):
    program = [sys.executable, HERE / "omni_pipeline.py", folder]
    done = subprocess.run(program, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == ANSWER


def test_the_module_serves_as_sgl_omni_does(folder):
    config, port = Path(folder, "config.yaml"), free_port()
    described = {"config_cls": "SumConfig", "model_path": "sum", "endpoints": {"base_path": folder}}
    config.write_text(json.dumps(described))
    arguments = ["serve", "--config", config, "--host", "127.0.0.1", "--port", str(port)]
    with (
        Server(sys.executable, "-c", SERVE, *arguments) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        while True:
            assert server.process.poll() is None, server.log()
            with contextlib.suppress(httpx.ConnectError):
                if client.get("/health").is_success:
                    break
            time.sleep(0.5)
        asked = {"model": "sum", "messages": [{"role": "user", "content": "sum"}]}
        reply = client.post("/v1/chat/completions", json=asked)
        assert reply.is_success, reply.text
        assert reply.json()["choices"][0]["message"]["content"] == ANSWER
