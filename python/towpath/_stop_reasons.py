"""Why an answer has stopped, which tells a node's eviction policy how soon a next turn may come."""

import enum


class StopReason(enum.IntEnum):
    """The numbers are those of the node's protocol."""

    UNKNOWN = 0
    END_OF_TURN = 1
    TOOL_CALL = 2
    LENGTH = 3
    ABORTED = 4
