import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from towpath import _arguments
from towpath._errors import InvalidArgument, Unsupported
from towpath._experts import ExpertProof, Experts
from towpath._ranges import format_experts
from towpath.transformers._expert_modules import Place, RemoteExperts, language_config, places_in

__all__ = ["RemoteExperts", "load_with_remote_experts"]

_log = logging.getLogger("towpath")

_EXPERT_WEIGHTS = [r"\.experts\.", r"\.(in|out)put_linear\.", r"\.moe\.(gate|up|down)_proj\."]
_WHERE = ("revision", "cache_dir", "token", "subfolder", "local_files_only")

# The first of these that knows a config gives the model's class.
_TASKS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)


def _stored_config(source: str | os.PathLike[str], where: dict[str, Any]) -> Any:
    given, _ = PreTrainedConfig.get_config_dict(source, **where)
    # transformers has the code of these two, but does not find it from their configs on the hub.
    if given.get("model_type") == "kimi_k2":
        return transformers.DeepseekV3Config.from_dict(given | {"model_type": "deepseek_v3"})
    if "model_type" not in given and given.get("architectures") == ["LongcatFlashForCausalLM"]:
        return transformers.LongcatFlashConfig.from_dict(given)
    if (name := given.get("model_type")) and name not in transformers.CONFIG_MAPPING:
        raise Unsupported(
            f"transformers has no code of its own for the model_type {name!r}, and it is not known "
            "how a checkpoint's own code calls its experts"
        )
    return AutoConfig.from_pretrained(source, trust_remote_code=False, **where)


def _class_of(config: Any) -> Any:
    for task in _TASKS:
        classes: Any = getattr(transformers, task, {})
        if type(config) in classes:
            return classes[type(config)]
    for name in config.architectures or ():
        if getattr(found := getattr(transformers, name, None), "config_class", None) is type(
            config
        ):
            return found
    raise Unsupported(f"transformers has no model for the model_type {config.model_type!r} alone")


def _check_sizes(model: Any, places: list[Place], experts: Experts) -> None:
    if not places:
        raise Unsupported(f"{type(model).__name__} has no experts")
    served, text = experts.model, language_config(model.config)
    hidden = getattr(text, "moe_latent_size", None) or text.hidden_size
    sizes = (hidden, places[0].num_experts, sorted({place.layer for place in places}))
    if sizes != served[1:]:
        raise InvalidArgument(
            f"the hosts serve {served.name}, whose hidden size, experts and layers are "
            f"{served[1:]}; this model's are {sizes}"
        )


def _remove_experts(model: Any, places: list[Place]) -> None:
    """Leaves None in their places, which quantisers pass over, whatever they look for."""
    for place in places:
        owner = model.get_submodule(place.owner)
        for key in place.weights:
            setattr(owner, key, None)
        # Some families would initialise the experts through the block that has them.
        block = model.get_submodule(place.owner.removesuffix(".experts"))
        if not [*block.parameters(recurse=False), *block.buffers(recurse=False)]:
            block._is_hf_initialized = True
    # DiffusionGemma ties its encoder's experts to its decoder's, and a tie must match something.
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    tied = model.all_tied_weights_keys
    for name in tied.keys() - names:
        if ".experts." in name:
            del tied[name]


def _without_mxfp4(config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """This quantiser is only for experts, and would put its own module in place of their owner."""

    def is_mxfp4(given: Any) -> bool:
        values = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
        return bool(values.get("quant_method") == "mxfp4")

    if is_mxfp4(getattr(config, "quantization_config", None)):
        return arguments | {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    if is_mxfp4(arguments.get("quantization_config")):
        return arguments | {"quantization_config": None}
    return arguments


def _changes_to(stored: Any, used: Any) -> dict[str, Any]:
    """Every value of the language model's config that is not the file's.

    The hosts' table of families knows which of them matter, so no list of keys is kept here.
    """

    def values(config: Any) -> Any:
        return json.loads(language_config(config).to_json_string(use_diff=False))

    before, after = values(stored) if stored else {}, values(used)
    for key in ("model_type", "quantization_config"):
        after.pop(key, None)
    return {key: value for key, value in after.items() if key not in before or before[key] != value}


def _own_files(
    config: Any, checkpoint: str | os.PathLike[str], arguments: dict[str, Any]
) -> tuple[str, str | None]:
    """The folder that the model was loaded from, and the weights' file if it is not the usual."""
    where = {key: arguments[key] for key in _WHERE if key in arguments}
    if os.path.isdir(checkpoint):
        folder = os.path.join(checkpoint, where.get("subfolder") or "")
    else:
        # The model has just been loaded from there, so this downloads nothing.
        where["revision"] = getattr(config, "_commit_hash", None) or where.get("revision")
        where["local_files_only"] = True
        folder = os.path.dirname(cached_file(checkpoint, "config.json", **where) or "")
    if arguments.get("use_safetensors") is False or arguments.get("gguf_file"):
        raise Unsupported(f"{folder} was not loaded from its safetensors")
    file = getattr(config, "transformers_weights", None)
    if (variant := arguments.get("variant")) and not file:
        single = f"model.{variant}.safetensors"
        index = f"model.safetensors.index.{variant}.json"
        file = single if os.path.isfile(f"{folder}/{single}") else index
    return folder, file


def _verify(
    config: Any,
    experts: Experts,
    checkpoint: str | os.PathLike[str],
    other: str | os.PathLike[str] | None,
    arguments: dict[str, Any],
) -> ExpertProof | None:
    """Compares the hosts with the checkpoint `other`, or else with the model's own."""
    try:
        stored = _stored_config(checkpoint, {k: arguments[k] for k in _WHERE if k in arguments})
    except (OSError, ValueError, Unsupported):
        # The caller has given a config in its place, and all of that counts.
        stored = None
    changes = _changes_to(stored, config)
    changes.pop("transformers_weights", None)
    if other is not None:
        folder, proof = other, experts.verify(other, config=changes)
    else:
        try:
            folder, file = _own_files(config, checkpoint, arguments)
            proof = experts.verify(folder, config=changes | {"transformers_weights": file})
        except Unsupported as problem:
            _log.warning("it is not known whether the hosts have this model's experts: %s", problem)
            return None
    if not experts.identity().digest:
        _log.warning("it is not known whether the gRPC workers have exactly this model's experts")
    if proof.compared < proof.experts:
        _log.warning(
            "%d of the hosts' %d experts were compared whole with %s, and the others by a sample; "
            "Experts.verify with max_bytes=None reads them all",
            proof.compared,
            proof.experts,
            folder,
        )
    return proof


def _report_missing(experts: Experts) -> None:
    """It is no error, since hosts may still be starting."""
    if missing := format_experts(experts.missing()):
        _log.warning(
            "no host has the experts %s; calls that need them fail until one does", missing
        )


def load_with_remote_experts(
    checkpoint: str | os.PathLike[str],
    experts: Experts | str | Sequence[str],
    *,
    timeout: float = 30.0,
    verify: bool | str | os.PathLike[str] = True,
    **arguments: Any,
) -> Any:
    """As `from_pretrained`, but the weights of the language model's experts are never loaded.

    The model's class is that of `AutoModelForCausalLM`, or the whole multimodal one if the
    checkpoint is of such a model. `experts` is an `Experts`, or the hosts to make one of. `timeout`
    is for one layer's call.

    Hosts whose experts are not those of `checkpoint` are refused, now and for as long as the model
    lives. If they should have another form of the model, such as a GGUF file, give its path as
    `verify`. With `verify=False` only the sizes are compared.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise InvalidArgument(f"checkpoint must be a folder or a name, not {checkpoint!r}")
    if not isinstance(experts, Experts | Sequence | Mapping):
        raise InvalidArgument(f"experts must be an Experts, or its hosts, not {experts!r}")
    if not isinstance(verify, bool | str | os.PathLike) or verify == "":
        raise InvalidArgument(f"verify must be True, False or a checkpoint's path, not {verify!r}")
    timeout = _arguments.amount("timeout", timeout)
    router = experts if isinstance(experts, Experts) else Experts(experts)
    config = arguments.get("config") or checkpoint
    if not isinstance(config, PreTrainedConfig):
        config = _stored_config(config, {key: arguments[key] for key in _WHERE if key in arguments})
    base = _class_of(config)
    places: list[Place] = []
    owners: list[Any] = []

    # The model is built with no memory behind it, so the experts are gone before any is given.
    def build(self: Any, *given: Any, **named: Any) -> None:
        base.__init__(self, *given, **named)
        places[:] = places_in(self)
        _check_sizes(self, places, router)
        _remove_experts(self, places)
        owners[:] = (self.get_submodule(place.owner) for place in places)

    ignored = [*(base._keys_to_ignore_on_load_unexpected or ()), *_EXPERT_WEIGHTS]
    members = {
        "__init__": build,
        "__module__": base.__module__,
        "_keys_to_ignore_on_load_unexpected": ignored,
    }
    without_experts: Any = type(base.__name__, (base,), members)
    loaded = without_experts.from_pretrained(checkpoint, **_without_mxfp4(config, arguments))
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.__class__ = base
    proof = None
    if verify is not False:
        other = None if verify is True else verify
        proof = _verify(model.config, router, checkpoint, other, arguments)
    for place, owner in zip(places, owners, strict=True):
        found = model.get_submodule(place.owner)
        if found is not owner or any(getattr(owner, key) is not None for key in place.weights):
            raise Unsupported(
                f"{place.owner} was replaced by {type(found).__name__} while the model loaded, so "
                "its experts cannot be remote; load it without that quantiser or kernel"
            )
        remote = RemoteExperts(router, place.layer, timeout)
        remote.proof = proof
        place.fill(remote)
    model.eval()
    _report_missing(router)
    return loaded
