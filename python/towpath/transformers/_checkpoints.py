"""Decides after which of a prompt's tokens the states are kept."""

_MAX_CHECKPOINTS = 16

# A step costs about as much as this many tokens of a prompt that is computed in one pass.
_TOKENS_PER_STEP = 8
_MIN_STEPS = 64


def checkpoints(start: int, end: int, interval: int, shared: int) -> list[int]:
    """The positions after `start`, up to and including `end`.

    `shared` is where the prompt leaves the stored ones. Others are likely to leave there too, as at
    the end of a system prompt. Copies of the states wait in memory until generation has ended, so
    the interval grows with a long prompt.
    """
    while (end - start) // interval > _MAX_CHECKPOINTS:
        interval *= 2
    return sorted(each for each in {*range(0, end, interval), shared, end} if start < each <= end)


def is_worth_stepping(cached: int, total: int) -> bool:
    """Whether to feed the rest of a prompt token by token, or to compute all of it in one pass."""
    return total - cached <= max(_MIN_STEPS, total // _TOKENS_PER_STEP)
