"""Runs a vLLM model's routed experts on Towpath's hosts. See docs/vllm-experts.md."""

#: In `--additional-config`. A worker that has remote experts keeps its `RemoteModel` under it too.
KEY = "towpath_experts"
