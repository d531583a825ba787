class Error(Exception):
    """The base of all of Towpath's errors. `code` names the kind, such as "overloaded"."""

    code = "internal"


class InvalidArgument(Error, ValueError, TypeError):
    code = "invalid_argument"


class NotFound(Error, ValueError):
    code = "not_found"


class Unsupported(Error, NotImplementedError):
    code = "not_implemented"


class NoCapableBackend(Error):
    code = "no_capable_backend"


class DeadlineExceeded(Error, TimeoutError):
    code = "timeout"


class Cancelled(Error):
    code = "cancelled"


class StaleHandle(Error):
    code = "stale_handle"


class Unreachable(Error, ConnectionError):
    code = "unreachable"


class PeerLost(Error, ConnectionError):
    code = "peer_lost"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def from_code(code: str, message: str) -> Error:
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    return error
