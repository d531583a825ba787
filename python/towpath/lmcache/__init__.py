"""A storage plugin for LMCache."""

from towpath.lmcache._plugin import TowpathBackend

__all__ = ["TowpathBackend"]
