"""A KV connector for vLLM, which loads it by configuration. See docs/engines.md."""

from towpath.vllm._connector import TowpathConnector

__all__ = ["TowpathConnector"]
