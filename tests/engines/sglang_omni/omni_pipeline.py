"""A program that runs two stages in processes of their own, from sglang-omni's configuration."""

import asyncio
import json
import sys

import torch
import towpath.sglang_omni
from sglang_omni.config import PipelineConfig, StageConfig
from sglang_omni.pipeline.mp_runner import MultiProcessPipelineRunner
from sglang_omni.relay.base import RELAY_REGISTRY
from sglang_omni.scheduling.simple_scheduler import SimpleScheduler

towpath.sglang_omni.install()


def relay_module():
    return RELAY_REGISTRY["shm"].__module__


def create_encoder():
    def encode(payload):
        payload.data = {"features": torch.arange(payload.request.inputs), "by": relay_module()}
        return payload

    return SimpleScheduler(encode)


def create_decoder():
    def decode(payload):
        relays = [payload.data["by"], relay_module()]
        payload.data = {"sum": int(payload.data["features"].sum()), "relays": relays}
        return payload

    return SimpleScheduler(decode)


def stage(name, **routing):
    factory, sizes = f"omni_pipeline.create_{name}", {"slot_size_mb": 8}
    return StageConfig(name=name, process=name, factory_path=factory, comm=sizes, **routing)


async def main(folder):
    stages = [stage("encoder", next="decoder"), stage("decoder", terminal=True)]
    config = PipelineConfig(model_path="none", stages=stages, endpoints={"base_path": folder})
    runner = MultiProcessPipelineRunner(config)
    await runner.start(timeout=240)
    try:
        print(json.dumps(await runner.coordinator.submit("r1", 1_000_000)))
    finally:
        await runner.stop()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
