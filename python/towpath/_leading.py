def count_leading(flags: list[bool]) -> int:
    """How many flags are true before the first that is false."""
    return flags.index(False) if False in flags else len(flags)
