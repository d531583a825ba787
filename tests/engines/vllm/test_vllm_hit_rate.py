"""How the connector's requests count in its node's hit rate."""

import dataclasses

import towpath
from processes import wait_until
from towpath.vllm._scheduler import Scheduler
from vllm_scheduling import BLOCK, text

PROMPT = text(0, 3 * BLOCK + 1)


def counted(store):
    lookups = store.status()["lookups"]
    return lookups["asked_blocks"], lookups["found_blocks"]


def test_a_miss_and_a_hit_each_count_once_and_a_ping_does_not(start, store):
    engine = start()
    engine([10])
    wait_until(lambda: engine.scheduler.connector._scheduler._link.client)
    assert counted(store) == (0, 0)
    assert (engine(PROMPT), counted(store)) == (0, (3, 0))
    assert (engine(PROMPT), counted(store)) == (3 * BLOCK, (6, 3))


def test_a_request_that_is_looked_up_again_while_it_waits_counts_once(start, store, monkeypatch):
    engine, asked, sources = start(max_num_seqs=1), [], towpath._native.Cache.sources
    engine(PROMPT)
    engine.forget()
    monkeypatch.setattr("towpath.vllm._finder._FRESH_SECONDS", 0)
    monkeypatch.setattr(
        towpath._native.Cache, "sources", lambda *given: asked.append(None) or sources(*given)
    )
    engine.submit([10], 300)
    engine.submit(PROMPT)
    engine.drain()
    assert len(asked) > 2 and counted(store) == (6, 3)


def test_the_search_for_the_first_releases_blocks_is_no_miss(start, store, monkeypatch):
    def with_older_layers(scheduler, layout):
        older = [each._replace(heads=2 * each.heads) for each in layout.layers]
        begin(scheduler, dataclasses.replace(layout, legacy_layers=older))

    begin = Scheduler._start
    monkeypatch.setattr(Scheduler, "_start", with_older_layers)
    engine = start()
    assert (engine(PROMPT), engine(PROMPT), counted(store)) == (0, 3 * BLOCK, (6, 3))
    assert engine.scheduler.connector._scheduler._link.client.legacy


def test_the_first_releases_blocks_are_still_found(start, monkeypatch):
    def with_newer_layers(scheduler, layout):
        newer = [each._replace(heads=2 * each.heads) for each in layout.layers]
        begin(scheduler, dataclasses.replace(layout, layers=newer, legacy_layers=layout.layers))

    writer, begin = start(), Scheduler._start
    writer(PROMPT)
    writer.forget()
    monkeypatch.setattr(Scheduler, "_start", with_newer_layers)
    engine = start()
    engine([10])
    request, connector = engine.submit(PROMPT + text(1, 2 * BLOCK)), engine.scheduler.connector
    wait_until(lambda: connector.get_num_new_matched_tokens(request, 0) == (3 * BLOCK, True))
    assert connector.get_num_new_matched_tokens(request, BLOCK) == (2 * BLOCK, True)
