"""The last release has one card and version 1 of the RDMA protocol. It works with today's."""

import shlex

from processes import ROOT, run

IN_THE_GUEST = """
set -e
{node} serve --listen 127.0.0.1:7411 --memory 64MiB >/dev/null &
until {node} status >/dev/null 2>&1; do sleep 1; done
{client} store 127.0.0.1:7411 rdma
{client} load 127.0.0.1:7411 rdma
{sender} put rdma | {client} get rdma
"""


def test_a_client_and_a_relay_work_with_the_other_releases_over_rdma(both):
    client, sender = (shlex.join(map(str, each.client)) for each in both)
    script = IN_THE_GUEST.format(
        node=shlex.quote(str(both[1].program)), client=client, sender=sender
    )
    printed = run(ROOT / "tests/with-soft-roce", "bash", "-c", script, timeout=600)
    assert printed.split() == ["64", "True", "True"]
