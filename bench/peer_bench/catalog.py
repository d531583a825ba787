"""All contests, in the order of the docs. They must be importable with nothing installed."""

from collections.abc import Container
from dataclasses import replace

from peer_bench import contests, lmcache_l2
from peer_bench.contests import TOWPATH, Contest
from peer_bench.vllm import contest as vllm

CONTESTS = [*contests.CONTESTS, vllm.CONTEST, lmcache_l2.CONTEST]


def select(names: Container[str], alone: bool) -> list[Contest]:
    """The contests that have these rows, without the rows and entrants that they can spare."""
    selected = []
    for contest in CONTESTS:
        if rows := [row for row in contest.rows if row.name in names]:
            entrants = [
                each
                for each in contest.entrants
                if any(map(each.does, rows)) and (each.system == TOWPATH or not alone)
            ]
            played = rows if contest.row_by_row else contest.rows
            selected.append(replace(contest, rows=played, entrants=entrants))
    return selected
