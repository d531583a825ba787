"""The server that the page on SGLang opens with."""

import argparse
import json
import re
import shlex

import pytest
import torch
from hicache_engine import LOADER
from manual import blocks, for_each, paste
from sglang.srt.server_args import ServerArgs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="SGLang's HiCache needs a GPU")
@pytest.mark.timeout(900)
@for_each(blocks("sglang"))
def test_a_pages_block_runs_as_pasted(block):
    assert '"finish_reason"' in paste(block)


@for_each(blocks("sglang"))
def test_sglang_takes_the_flags_and_they_name_the_backend_that_is_tested(block):
    command = re.search(r"sglang serve (.*?) &", block.code.replace("\\\n", ""), re.S)[1]
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    given = parser.parse_args(["--model-path", *shlex.split(command)])
    assert given.enable_hierarchical_cache and given.hicache_storage_backend == "dynamic"
    options = json.loads(given.hicache_storage_backend_extra_config)
    assert options == LOADER | {"interface_v1": 1, "node": "127.0.0.1:7411"}
