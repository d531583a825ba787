"""An entrant's process. It runs in a scratch folder, and does a trial whenever it is asked."""

import importlib
import json
import socket
import sys
import traceback
from typing import Any


def main() -> None:
    name, descriptor, options = sys.argv[1:]
    module, _, kind = name.rpartition(".")
    channel = socket.socket(fileno=int(descriptor)).makefile("rw")
    entrant: Any = None
    while line := channel.readline():
        try:
            if entrant is None:
                make = getattr(importlib.import_module(f"peer_bench.{module}"), kind)
                entrant = make(**json.loads(options))
                reply = {"result": entrant.version()}
            else:
                reply = {"result": entrant.trial(*json.loads(line))}
        except Exception as problem:
            traceback.print_exc()
            reply = {"problem": f"{type(problem).__name__}: {problem}".splitlines()[0]}
        print(json.dumps(reply), file=channel, flush=True)


if __name__ == "__main__":
    main()
