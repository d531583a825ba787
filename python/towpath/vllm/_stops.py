"""Tells why a request has ended, from the little that vLLM's engine core knows of it.

The API server, which parses tool calls and looks for stop strings, is another process.
"""

from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

from towpath._stop_reasons import StopReason

# The tokens by which vLLM's parsers know a tool call. One counts only if the tokenizer has it as a
# single token.
_TOOL_CALL_TOKENS = (
    "<tool_call>",
    "<tool_calls>",
    "<|tool_call>",
    "<|tool_call|>",
    "<|tool_call_start|>",
    "<|tool_calls_section_begin|>",
    "<\uff5ctool\u2581calls\u2581begin\uff5c>",
    "<longcat_tool_call>",
    "<minimax:tool_call>",
    "<seed:tool_call>",
    "<start_function_call>",
    "<|START_ACTION|>",
    "<|call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
)


def _vocabulary(config: Any) -> dict[str, int]:
    # The engine core has loaded the tokenizer already, unless it runs without one.
    tokenizer = cached_tokenizer_from_config(config.model_config)
    try:
        return {} if tokenizer is None else tokenizer.get_vocab()
    except NotImplementedError:
        return {}


class Stops:
    def __init__(self, config: Any) -> None:
        vocabulary = _vocabulary(config)
        self._has_tokenizer = bool(vocabulary)
        self._tool_calls = {vocabulary[each] for each in _TOOL_CALL_TOKENS if each in vocabulary}

    def reason(self, request: Any) -> StopReason:
        """For a request that generates text."""
        if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
            return StopReason.LENGTH
        # The API server also aborts a request when it finds one of its stop strings.
        if request.status == RequestStatus.FINISHED_ABORTED and not request.sampling_params.stop:
            return StopReason.ABORTED
        if request.status != RequestStatus.FINISHED_STOPPED or not self._has_tokenizer:
            return StopReason.UNKNOWN
        if self._tool_calls.isdisjoint(request.output_token_ids[:]):
            return StopReason.END_OF_TURN
        return StopReason.TOOL_CALL
