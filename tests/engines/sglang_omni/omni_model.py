"""A model of two stages, for sglang-omni to run in processes of their own."""

import torch
from pydantic import Field
from sglang_omni.config import PipelineConfig, StageConfig
from sglang_omni.relay.base import RELAY_REGISTRY
from sglang_omni.scheduling.simple_scheduler import SimpleScheduler


def describe_relay():
    return RELAY_REGISTRY["shm"].__mro__[1].__name__


def create_encoder():
    def encode(payload):
        payload.data = {"features": torch.arange(1_000_000), "by": describe_relay()}
        return payload

    return SimpleScheduler(encode)


def create_decoder():
    def decode(payload):
        total, sender = payload.data["features"].sum(), payload.data["by"]
        payload.data = {"text": f"{total} from {sender} to {describe_relay()}"}
        return payload

    return SimpleScheduler(decode)


def stage(name, **routing):
    factory, sizes = f"omni_model.create_{name}", {"slot_size_mb": 8}
    return StageConfig(name=name, process=name, factory_path=factory, comm=sizes, **routing)


class SumConfig(PipelineConfig):
    stages: list[StageConfig] = Field(
        default_factory=lambda: [stage("encoder", next="decoder"), stage("decoder", terminal=True)]
    )
