"""What shapes the bytes of SGLang's pages. Its own keys cover only the served name."""

import logging
import os
from typing import Any

import psutil
from sglang.srt.runtime_context import get_lora, get_model, get_serving, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from towpath._block_bypasses import Bypass
from towpath._callers import callers_local
from towpath._checkpoint_files import NAME_THEM, checkpoint_version, is_commit, local_files
from towpath.sglang._departures import departures
from towpath.sglang._updates import updates

_log = logging.getLogger("towpath")

# With any other, the weights come from another process or service, whatever the path holds.
_FORMATS_OF_FILES = {
    *("auto", "pt", "safetensors", "fastsafetensors", "instanttensor", "npcache", "mistral"),
    *("gguf", "bitsandbytes", "runai_streamer", "sharded_state", "presharded", "layered"),
    *("expert_pack", "flash_rl", "dummy"),
}
# Each names a file or folder that SGLang loads beside the checkpoint.
_SIDE_FILES = (
    "quantization_param_path",
    "decrypted_config_file",
    "decrypted_draft_config_file",
    "modelopt_checkpoint_restore_path",
)

# Settings that only choose or verify tokens are left out, since a page holds accepted tokens.
_DRAFT_SETTINGS = (
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
    "speculative_draft_model_quantization",
    "speculative_draft_load_format",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_window_size",
    "speculative_draft_sink_size",
    "speculative_dflash_draft_kv_ring",
    "speculative_enable_w4a4_mxfp4_megamoe",
    "enable_multi_layer_eagle",
)


class Weights:
    """The model as it was loaded, and as it has been updated since."""

    def __init__(self, *, has_revision: bool) -> None:
        """A revision stands for the checkpoints of the target and the draft, as loaded."""
        self._versions: list[object] = []
        self._unknown: str | None = None
        try:
            self._versions = self._read_versions(has_revision)
        except Bypass as bypass:
            self._unknown = bypass.why

    def describe(self) -> list[str]:
        """Call this for each use, since the answer changes. Raises `Bypass` while there is none.

        It begins as in the first release, and has more only where that said too little.
        """
        if self._unknown:
            raise Bypass("unknown_weights", self._unknown)
        model, state = get_model(), updates()
        with state.lock:
            state.check()
            described = (
                model.model_path,
                model.revision,
                model.quantization,
                model.quantization_param_path,
                model.json_model_override_args,
                get_serving().weight_version,
            )
            checkpoints, others = self._versions
            more = [[state.reloaded] if state.reloaded else checkpoints, others, departures()]
        return [str(each) for each in (*described, *_draft(), *(more if any(more) else ()))]

    @staticmethod
    def _read_versions(has_revision: bool) -> list[object]:
        model, spec = get_model(), get_spec()
        checkpoints = []
        if not has_revision and not updates().reloaded:
            if model.load_format not in _FORMATS_OF_FILES or model.delete_ckpt_after_loading:
                why = f"the weights, loaded as {model.load_format}, have no files to tell them by"
                raise Bypass("unknown_weights", f"{why}. {NAME_THEM}")
            checkpoints = _version(model.model_path, model.revision)
            if _draft() and spec.speculative_draft_model_path not in (None, model.model_path):
                checkpoints += _version(
                    spec.speculative_draft_model_path, spec.speculative_draft_model_revision
                )
        # SGLang's keys know an adapter of --lora-paths by its name and path, and later ones by a
        # random id. They do not show which adapter a page is for, so these count for all pages.
        adapters = sorted(each.lora_path for each in get_lora().lora_paths or ())
        paths = [*filter(None, (getattr(model, name) for name in _SIDE_FILES)), *adapters]
        others = [each for path in paths for each in _version(path, None, is_named=has_revision)]
        return [checkpoints, others]


def _version(path: str, revision: str | None, *, is_named: bool = False) -> list[str]:
    version = checkpoint_version(path, revision, get_model().download_dir)
    is_in_engine = callers_local("self", _is_scheduler)
    if version is None and not is_commit(revision):
        why = f"neither the files nor the commit of {path!r} can be found. {NAME_THEM}"
        if is_in_engine and not is_named:
            raise Bypass("unknown_weights", why)
        # Whoever gives a revision, or opens the backend by hand, vouches for the name.
        _log.warning("Towpath knows the model only by name: %s", why)
    # A backend can be attached long after the scheduler has loaded its model.
    if is_in_engine:
        started = psutil.Process().create_time()
        for file in local_files(path):
            if os.path.getmtime(file) > started:
                why = f"{file} was written after SGLang started, so it may not be what was loaded"
                raise Bypass("unknown_weights", f"{why}. Restart SGLang.")
    return [version] if version else []


def _is_scheduler(caller: Any) -> bool:
    return "tp_worker" in getattr(caller, "__dict__", ())


def _draft() -> list[object]:
    """Empty without a draft model, so that such an engine finds what earlier releases stored.

    It goes into the keys of every pool, because SGLang packs some drafts' layers into the
    target's own pages.
    """
    spec = get_spec()
    if not SpeculativeAlgorithm.from_string(spec.speculative_algorithm).has_draft_model():
        return []
    settings = [getattr(spec, name) for name in _DRAFT_SETTINGS]
    # A multi-layer draft runs one layer for each step, and each has its own KV.
    layers = spec.speculative_num_steps if spec.enable_multi_layer_eagle else None
    return [*settings, layers, get_model().decrypted_draft_config_file]
