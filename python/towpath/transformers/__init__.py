"""Adapters for transformers 5: prefix reuse, and experts on other machines."""

from towpath.transformers._prefix_cache import PrefixCache
from towpath.transformers._remote_experts import load_with_remote_experts

__all__ = ["PrefixCache", "load_with_remote_experts"]
