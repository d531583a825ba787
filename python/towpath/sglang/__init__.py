"""A storage backend for SGLang's HiCache, which loads it as `dynamic`."""

from towpath.sglang._storage import TowpathStorage

__all__ = ["TowpathStorage"]
