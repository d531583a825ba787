"""The relay's own converters. The bindings call them for all but the plainest arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from towpath import _arguments
from towpath._errors import InvalidArgument


def request(request_id: object) -> bytes:
    return _arguments.raw("request_id", _arguments.label("request_id", request_id))


def _ranks(dst_rank: Any) -> list[int]:
    if isinstance(dst_rank, int) or not isinstance(dst_rank, Sequence):
        return [_arguments.whole("dst_rank", dst_rank)]
    named = _arguments.items("dst_rank", dst_rank, "a rank or a list of ranks")
    return [_arguments.whole("dst_rank", rank) for rank in named]


def receivers(dst_rank: Any, given: Any) -> tuple[list[int], int]:
    ranks = [] if dst_rank is None else _ranks(dst_rank)
    count = _arguments.whole("receivers", given, 1)
    if ranks and count not in (1, len(ranks)):
        _arguments.warn("receivers is ignored, since dst_rank names the receivers")
    return ranks, count


def metadata_text(metadata: Any) -> bytes:
    text = metadata.get("towpath") if isinstance(metadata, Mapping) else None
    if not isinstance(text, str):
        raise InvalidArgument("the metadata is malformed: it is not from a Towpath put")
    return _arguments.raw("metadata", text)


def _contains(given: Any, expected: Any) -> bool:
    """Equality that allows for added keys, and for lists that a serializer has made tuples."""
    if isinstance(expected, dict):
        return isinstance(given, Mapping) and all(
            _contains(given.get(key), value) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return (
            isinstance(given, list | tuple)
            and len(given) == len(expected)
            and all(map(_contains, given, expected))
        )
    return type(given) is type(expected) and bool(given == expected)


def check_unaltered(metadata: Any, expected: dict[str, Any]) -> None:
    if metadata != expected and not _contains(metadata, expected):
        raise InvalidArgument("the metadata is malformed: its fields were altered")
