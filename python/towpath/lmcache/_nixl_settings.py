"""Turns LMCache's settings for its NIXL storage into those of a node."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from towpath import _arguments
from towpath._errors import InvalidArgument, Unsupported

_DEVICES = {
    "POSIX": ("cpu",),
    "GDS": ("cpu", "cuda"),
    "GDS_MT": ("cpu", "cuda"),
    "OBJ": ("cpu", "cuda"),
}
_KEY_VARIABLES = {
    "access_key": "AWS_ACCESS_KEY_ID",
    "secret_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
}
_S3_PARAMETERS = {*_KEY_VARIABLES, "bucket", "ca_bundle", "region", "endpoint_override", "scheme"}
_PAGE = 4096

_log = logging.getLogger("towpath")


def node_settings(config: Any, metadata: Any, block_bytes: int, replica: int = 0) -> dict[str, Any]:
    """One worker's tiers. Each worker has a node, and so a folder or prefix, of its own.

    `replica` tells apart the same worker of several engines on one machine.
    """
    extra = config.extra_config
    backend, device = extra["nixl_backend"], config.nixl_buffer_device
    if not isinstance(backend, str) or backend not in _DEVICES:
        raise Unsupported(f"nixl_backend must be POSIX, GDS, GDS_MT or OBJ, not {backend!r}")
    kind = str(device).partition(":")[0]
    if kind not in _DEVICES[backend]:
        raise InvalidArgument(
            f"nixl_backend {backend} needs a nixl_buffer_device of "
            f"{' or '.join(_DEVICES[backend])}, not {device!r}"
        )
    if kind == "cuda" and config.nixl_buffer_size is None:
        raise InvalidArgument(f"nixl_buffer_device {device} needs a nixl_buffer_size")
    used = _S3_PARAMETERS if backend == "OBJ" else set()
    if not replica and (ignored := sorted(map(str, _parameters(extra).keys() - used))):
        _log.warning("Towpath ignores these nixl_backend_params: %s", ", ".join(ignored))
    chunks = _arguments.whole("nixl_pool_size", extra.get("nixl_pool_size"))
    taken = -(-block_bytes // _PAGE) * _PAGE
    settings: dict[str, Any] = {"memory": max(2**30, 4 * taken)}
    if config.nixl_buffer_size is not None:
        size = _arguments.whole("nixl_buffer_size", config.nixl_buffer_size, 1, 2**62)
        settings["memory"] = -(-size // taken) * taken
    home = f"towpath-worker-{metadata.worker_id}" + (f".{replica}" if replica else "")
    # Each chunk also has a header, and each folder some pages of its own.
    room = chunks * (taken + _PAGE)
    if backend == "OBJ":
        sized = {"s3_size": room} if chunks else {}
        return settings | sized | _s3(extra, home) | {"worker_id": metadata.local_worker_id}
    folders = [os.path.join(path, home) for path in _paths(backend, extra.get("nixl_path"))]
    settings["disk"] = folders
    if chunks:
        settings["disk_size"] = room + room // 1000 + len(folders) * (taken + 8 * _PAGE)
    elif "disk_size" not in (extra.get("towpath.settings") or {}):
        raise InvalidArgument(
            "a nixl_pool_size of 0 sets no limit, but the disk tier needs one; "
            "give a number of chunks, or disk_size in towpath.settings"
        )
    if backend != "POSIX":
        settings["disk_io"] = backend.lower()
    return settings


@contextlib.contextmanager
def s3_keys(extra: Mapping[str, Any]) -> Iterator[None]:
    """Shows the keys of `nixl_backend_params` to a node that starts meanwhile.

    A node takes keys only from the environment and the AWS files.
    """
    given = _parameters(extra) if extra.get("nixl_backend") == "OBJ" else {}
    if not given.get("access_key") and not given.get("secret_key"):
        yield
        return
    before = {variable: os.environ.get(variable) for variable in _KEY_VARIABLES.values()}
    try:
        for name, variable in _KEY_VARIABLES.items():
            os.environ[variable] = str(given.get(name) or "")
        yield
    finally:
        for variable, value in before.items():
            if value is None:
                os.environ.pop(variable, None)
            else:
                os.environ[variable] = value


def _parameters(extra: Mapping[str, Any]) -> Mapping[str, Any]:
    given = extra.get("nixl_backend_params") or {}
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"nixl_backend_params must be a mapping, not {type(given).__name__}")
    return given


def _paths(backend: str, given: Any) -> list[str]:
    listed = given.split(",") if isinstance(given, str) else given
    if isinstance(listed, list | tuple):
        paths = [_arguments.text("nixl_path", each).strip() for each in listed]
        if any(paths):
            return list(dict.fromkeys(path for path in paths if path))
    raise InvalidArgument(f"nixl_backend {backend} needs a folder as nixl_path, not {given!r}")


def _s3(extra: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    given = _parameters(extra)
    bucket = given.get("bucket") or os.environ.get("AWS_DEFAULT_BUCKET")
    if not bucket:
        raise InvalidArgument("nixl_backend OBJ needs a bucket in nixl_backend_params")
    if given.get("ca_bundle") and given["ca_bundle"] != os.environ.get("AWS_CA_BUNDLE"):
        raise Unsupported("Towpath takes nixl_backend_params' ca_bundle only as AWS_CA_BUNDLE")
    settings: dict[str, Any] = {"s3": f"s3://{bucket}/{prefix}"}
    if given.get("region"):
        settings["s3_region"] = given["region"]
    endpoints = extra.get("nixl_endpoint_list")
    if endpoints is not None:
        if not isinstance(endpoints, list | tuple) or not endpoints:
            raise InvalidArgument(f"nixl_endpoint_list must list some URLs, not {endpoints!r}")
        for each in endpoints:
            if not str(each).startswith(("http://", "https://")):
                raise InvalidArgument(f"{each!r} in nixl_endpoint_list lacks http:// or https://")
        settings["s3_endpoints"] = list(endpoints)
    elif endpoint := given.get("endpoint_override") or os.environ.get("AWS_ENDPOINT_OVERRIDE"):
        scheme = "" if "://" in str(endpoint) else f"{given.get('scheme') or 'https'}://"
        settings["s3_endpoint"] = f"{scheme}{endpoint}"
    return settings
