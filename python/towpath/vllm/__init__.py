"""A KV connector for vLLM, which loads it by configuration."""

from towpath.vllm._connector import TowpathConnector

__all__ = ["TowpathConnector"]
