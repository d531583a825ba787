"""A user's own program, which runs one request through a configured pipeline."""

import asyncio
import sys

import towpath.sglang_omni
from omni_model import SumConfig
from sglang_omni.pipeline.mp_runner import MultiProcessPipelineRunner

towpath.sglang_omni.install()


async def main(folder):
    runner = MultiProcessPipelineRunner(
        SumConfig(model_path="sum", endpoints={"base_path": folder})
    )
    await runner.start(timeout=240)
    try:
        print((await runner.coordinator.submit("r1", "prompt"))["text"])
    finally:
        await runner.stop()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
