"""The line that says where an engine's blocks go, and under what name."""

from towpath.vllm._client import Connection
from towpath.vllm._groups import Groups
from towpath.vllm._log import log
from towpath.vllm._messages import Layout
from towpath.vllm._settings import Settings


def log_start(
    settings: Settings,
    revision: str | None,
    groups: Groups,
    layout: Layout,
    connection: Connection | None,
) -> None:
    a_token = a_checkpoint = 0
    for group in groups.all:
        a_block = layout.block_tokens * sum(
            layer.heads * (layer.key_size + layer.value_size)
            for layer in layout.layers
            if layer.group == groups.number(group.index)
        )
        if group.kind == "full":
            a_token += a_block // group.block_size
        else:
            a_checkpoint += a_block * max(-(-group.reach // group.block_size), 1)
    node = f"node {' or '.join(settings.addresses)}, which does not answer yet"
    if connection:
        node = f"node {connection.address} over {connection.transport}"
    log.info(
        "Towpath uses %s%s, for model %r %s, in namespace %s: %d bytes a token%s, in blocks of %d "
        "tokens. To share with an engine that calls these weights otherwise, give both the same "
        '"model" and "revision" in kv_connector_extra_config.',
        node,
        f", with ranks {layout.ranks}" if layout.ranks else "",
        settings.model,
        f"at revision {revision!r}" if revision else "with fingerprinted weights",
        layout.namespace,
        a_token,
        f" and up to {a_checkpoint} a checkpoint" if a_checkpoint else "",
        groups.alignment,
    )
