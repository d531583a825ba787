"""LMCache's multiprocess server, with its eviction sped up to suit a shrunken workload.

The server looks once a second for something to evict, and drops saves while it is full. A second
of these rows writes a good part of the cache, so that would count against it as no real load does.
"""

import runpy
import time
from types import SimpleNamespace

SPEEDUP = 50

if __name__ == "__main__":
    from lmcache.v1.distributed.storage_controllers import eviction_controller

    faster = vars(time) | {"sleep": lambda seconds: time.sleep(seconds / SPEEDUP)}
    eviction_controller.time = SimpleNamespace(**faster)
    runpy.run_module("lmcache.v1.multiprocess.server", run_name="__main__")
