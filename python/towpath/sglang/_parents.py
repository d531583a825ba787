"""Gets SGLang to say which page comes before those that it stores.

A node evicts no page before its children, but it knows only the parents that it was told.
SGLang stores a prefix in many calls, and by default names no parent in any of them. A head
could then be evicted before its tail, which would take up room and never hit again.
"""

import functools
from typing import Any

from sglang.srt.mem_cache.unified_cache.storage_attachment import StorageAttachment

from towpath.sglang._updates import updates


def pass_prefix_keys_to(backend_class: type) -> None:
    """Sets `hicache_storage_pass_prefix_keys` on each tree that attaches such a backend.

    SGLang removes the setting from a backend's options, and gives a backend no way to ask for
    it. So this wraps the one method that applies it, at the start and on a later attach. Both
    call that method after they have imported the backend.
    """
    apply = StorageAttachment.apply_runtime_config

    @functools.wraps(apply)
    def apply_with_prefix_keys(attachment: Any, **settings: Any) -> None:
        if isinstance(attachment._cache.cache_controller.storage_backend, backend_class):
            settings["hicache_storage_pass_prefix_keys"] = True
            updates().follow(attachment._cache)
        apply(attachment, **settings)

    StorageAttachment.apply_runtime_config = apply_with_prefix_keys
