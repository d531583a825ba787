"""A MoE model generates with its experts on two hosts, and one of them is killed midway.

Usage: python examples/remote_experts.py [MODEL]    with towpath, torch and transformers installed
"""

import contextlib
import os
import subprocess
import sys
from typing import Any

import torch
import towpath
from huggingface_hub import snapshot_download
from towpath.transformers import load_with_remote_experts
from transformers import AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEW_TOKENS = 24


class Saboteur:
    """A streamer that kills a host halfway through."""

    def __init__(self, host: "subprocess.Popen[str]") -> None:
        self.host = host
        self.tokens = 0

    def put(self, _: Any) -> None:
        self.tokens += 1
        if self.tokens == NEW_TOKENS // 2:
            self.host.kill()

    def end(self) -> None:
        pass


def start_host(stack: contextlib.ExitStack, folder: str) -> tuple["subprocess.Popen[str]", str]:
    serve = [sys.executable, "-m", "towpath", "serve", "--listen", "127.0.0.1:0"]
    host = stack.enter_context(
        subprocess.Popen([*serve, "--experts", folder], stdout=subprocess.PIPE, text=True)
    )
    stack.callback(host.terminate)
    ready = host.stdout.readline().split() if host.stdout else []
    return host, ready[1] if ready else sys.exit("error: a host did not start")


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    files = ["*.json", "*.txt", "*.safetensors"]
    folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=files)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("A towpath is", return_tensors="pt")
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    with contextlib.ExitStack() as stack:
        hosts, addresses = zip(*(start_host(stack, folder) for _ in range(2)), strict=True)

        experts = towpath.Experts(addresses)
        model = load_with_remote_experts(folder, experts, dtype=torch.float32)
        expected = model.generate(**prompt, **settings)

        output = model.generate(**prompt, **settings, streamer=Saboteur(hosts[0]))
        if not torch.equal(output, expected):
            sys.exit("error: losing a host changed the text")
        print(tokenizer.decode(output[0]))
        print(f"the same with a host killed; {model.num_parameters():,} parameters are local")
        for host in experts.hosts():
            print(host.address, host.problem or f"answered {host.answered} requests")
        experts.close()


if __name__ == "__main__":
    main()
