"""Usage: python -m towpath.vllm check MODEL [vLLM's own flags]"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

_DESCRIPTION = """Starts vLLM with these flags, and compares the log probabilities after a hit in
Towpath with those of a recompute. Without --kv-transfer-config, it starts a node for the purpose.
The status is 0 if the hits are right, 1 if they are wrong, 2 for bad usage, and 3 if it cannot
tell."""


@contextlib.contextmanager
def _own_node() -> Iterator[dict[str, Any]]:
    """Gives the connector's settings for it."""
    memory = min(4 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
    with tempfile.TemporaryDirectory(prefix="towpath-check-") as folder:
        credentials = os.path.join(folder, "credentials")
        flags = ["--listen", "127.0.0.1:0", "--memory", f"{memory >> 20}MiB"]
        command = [sys.executable, "-m", "towpath", "serve", *flags, "--credentials", credentials]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
            try:
                assert node.stdout is not None
                word, _, address = node.stdout.readline().partition(" ")
                if word != "ready":
                    raise OSError("the node for this check did not start")
                yield {"node": address.strip(), "credentials": credentials}
            finally:
                node.terminate()


def _with_both_roles(transfer: Any) -> Any:
    """The Towpath connector of these settings, alone, and able to save as well as load."""
    from vllm.config import KVTransferConfig

    listed = transfer.kv_connector_extra_config.get("connectors", [])
    for each in [vars(transfer), *listed]:
        if each.get("kv_connector") == "TowpathConnector":
            return KVTransferConfig(
                kv_connector="TowpathConnector",
                kv_connector_module_path="towpath.vllm",
                kv_role="kv_both",
                kv_connector_extra_config=each.get("kv_connector_extra_config", {}),
            )
    return None


def main(arguments: list[str]) -> int:
    if arguments[:1] != ["check"]:
        asked = arguments in (["-h"], ["--help"])
        print(__doc__, _DESCRIPTION, sep="\n\n", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    # The check sends a function to this engine's own workers, which clears their pages.
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from vllm import LLM, EngineArgs
    from vllm.config import KVTransferConfig
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from towpath.vllm import _check

    parser = FlexibleArgumentParser(prog="python -m towpath.vllm check", description=_DESCRIPTION)
    parser.add_argument(
        "--check-tokens", type=int, help="the prompts' length (default: 1024, or three blocks)"
    )
    given = make_arg_parser(parser).parse_args(arguments[1:])
    if given.model_tag is None and given.model == parser.get_default("model"):
        parser.error("name the MODEL")
    if given.check_tokens is not None and given.check_tokens < 1:
        parser.error("--check-tokens must be at least 1")
    given.model = given.model_tag or given.model
    engine = EngineArgs.from_cli_args(given)
    if engine.data_parallel_size > 1:
        parser.error("it checks one replica, so leave out --data-parallel-size")
    engine.disable_log_stats = True
    with contextlib.ExitStack() as stack:
        transfer = engine.kv_transfer_config or KVTransferConfig(
            kv_connector="TowpathConnector",
            kv_role="kv_both",
            kv_connector_extra_config=stack.enter_context(_own_node()),
        )
        engine.kv_transfer_config = _with_both_roles(transfer)
        if engine.kv_transfer_config is None:
            parser.error("--kv-transfer-config names no TowpathConnector")
        llm = LLM.from_engine_args(engine)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        verdict = _check.run(llm, given.check_tokens)
    print(verdict.text)
    return verdict.status


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except Exception:
        # Python's own status for this would say that the hits are wrong.
        sys.excepthook(*sys.exc_info())
        sys.exit(3)
