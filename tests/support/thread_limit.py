"""A limit on the threads that Python may start."""

import threading


def limit_threads(monkeypatch, spare):
    """Lets only `spare` more run at once, and returns those that were there before."""
    before, start = set(threading.enumerate()), threading.Thread.start

    def limited(thread):
        if len(set(threading.enumerate()) - before) == spare:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    return before
