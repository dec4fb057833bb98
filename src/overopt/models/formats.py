"""What a checkpoint's config and the names of its tensors say of how it must be read. No weights are loaded."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from overopt.base.errors import HubError, UserError
from overopt.base.files import Row, read_json
from overopt.base.sources import ADAPTER_CONFIG, ModelSettings, Source, locate

_DEQUANTIZED = ("fp8", "mxfp4")  # transformers turns these into ordinary weights, with no further package
_HEADS = ("score", "classifier", "classifier.out_proj", "classification_head.out_proj")
_ADAPTER_PREFIX = "base_model.model."
# The release that wrote format 1 didn't check its fast paths. They are exact for these model types, so what it stored
# for them can be reused. The list describes that release: never add to it.
_RIGHT_IN_FORMAT_1 = {
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi", "phi3", "llama", "mistral", "mixtral"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "olmo", "olmo2", "smollm3"),
    *("granite", "stablelm", "mamba", "bert", "distilbert", "roberta", "xlm-roberta", "electra", "albert"),
    *("deberta", "deberta-v2", "modernbert", "mpnet"),
}


def text_config(config: Row) -> Row:
    """Of the language model inside a multimodal one."""
    return config.get("text_config") or config


def format_1_was_right(config: Row) -> bool:
    """Whether results that format 1 stored for this model may be reused."""
    return (
        config.get("model_type") in _RIGHT_IN_FORMAT_1
        and not config.get("auto_map")
        and not quantization(config)
        and not caps_attention(config)
        and not length_dependent_ropes(config)
    )


def logit_scale_and_cap(text: Row) -> tuple[float, float | None]:
    """What Cohere's, Granite's and Gemma's models do after their output layer. The check at load time confirms it."""
    return (text.get("logit_scale") or 1) / (text.get("logits_scaling") or 1), text.get("final_logit_softcapping")


def caps_attention(config: Row) -> bool:
    return any(part.get("attn_logit_softcapping") for part in _nested(config))


def length_dependent_ropes(config: Mapping[str, Any]) -> list[tuple[str, float]]:
    """The kind of each, and the length past which its frequencies change."""
    found = []
    context = config.get("max_position_embeddings") or math.inf
    for rope in _nested(config.get("rope_parameters") or config.get("rope_scaling") or {}):
        kind = str(rope.get("rope_type") or rope.get("type"))
        if "dynamic" in kind:
            found.append(("dynamic", context))
        elif "long_factor" in rope:  # longrope, under any of its names
            key = "original_max_position_embeddings"
            found.append(("longrope", rope.get(key) or config.get(key) or context))
    return found


def quantization(config: Row) -> Row | None:
    return config.get("quantization_config") or text_config(config).get("quantization_config")


def own_class(config: Row) -> str | None:
    """The auto class under which the checkpoint's own code offers its architecture."""
    for auto_class, reference in (config.get("auto_map") or {}).items():
        if str(reference).rpartition(".")[2] in (config.get("architectures") or []):
            return str(auto_class)
    return None


def check_loadable(model: Source) -> None:
    """Refuse what transformers would load without a word, as another model than it is."""
    role = model.setting.removesuffix(".path")
    if (settings := quantization(model.config)) and settings.get("quant_method") not in _DEQUANTIZED:
        raise UserError(
            f"{model.setting}: {model.path} is quantized with {settings.get('quant_method', 'bitsandbytes')}, which "
            "overopt can't compute with.\nName the model that it was made from; trainer.precision=bf16 halves its size."
        )
    if not model.trust_remote_code and (own := _own_architectures(model.config)):
        import transformers

        if not own <= set(dir(transformers)):
            raise UserError(
                f"{model.setting}: {model.path} brings its own code, without which it would be another model.\n"
                f"If you trust it, set {role}.trust_remote_code=true."
            )


def _own_architectures(config: Row) -> set[str]:
    """The classes in its own code that stand for this checkpoint, by its name or by its head."""
    names = config.get("architectures") or []
    return {
        name
        for auto_class, reference in (config.get("auto_map") or {}).items()
        if (name := str(reference).rpartition(".")[2]) in names
        or (auto_class != "AutoModel" and any(each.endswith(auto_class.removeprefix("AutoModel")) for each in names))
    }


def label_names(config: Row) -> dict[int, str]:
    names = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return {int(column): name for column, name in names.items()}


def with_labels(config: Row, count: int) -> Row:
    if len(label_names(config)) == count:
        return config
    names = label_names({"num_labels": count})
    others = {key: value for key, value in config.items() if key != "num_labels"}
    return others | {"id2label": names, "label2id": {name: column for column, name in names.items()}}


def openrlhf_head(model: Source) -> str | None:
    """The name of its head, if OpenRLHF trained it: that has one row, whatever the config says of labels."""
    config = model.config
    names = config.get("architectures") or []
    if own_class(config) and model.trust_remote_code:
        return None
    if prefix := config.get("value_head_prefix"):
        return str(prefix)
    is_classifier = any("SequenceClassification" in name or name == "RewardModel" for name in names)
    if is_classifier and ("normalize_reward" in config or label_names(config) == label_names({})):
        shapes = tensor_shapes(model, ("score.weight", "value_head.weight"))
        return next((name.removesuffix(".weight") for name, shape in shapes.items() if shape[0] == 1), None)
    return None


def is_adapter(model: Source) -> bool:
    return "peft_type" in model.config


def check_adapter(adapter: Source) -> None:
    """Other kinds act only through PEFT's own wrapper, as on prompts of their own."""
    if adapter.config.get("peft_type") != "LORA" or adapter.config.get("alora_invocation_tokens"):
        raise UserError(
            f"{adapter.setting}: {adapter.path} is no plain LoRA adapter. Merge it into its model, and save that."
        )


def find_base(adapter: Source, named: Row, setting: str) -> Source:
    """The model under a reward model's adapter: the one that the user has `named`, or else the adapter."""
    check_adapter(adapter)
    if adapter.config.get("task_type") not in ("SEQ_CLS", None):
        raise UserError(
            f"{adapter.setting}: {adapter.path} is an adapter for {adapter.config['task_type']}, not for SEQ_CLS.\n"
            "Name a reward model. To train one from this, merge it into its model and save that."
        )
    path = named["path"] or adapter.config.get("base_model_name_or_path")
    revision = named["revision"] or (None if named["path"] else adapter.config.get("revision"))
    way_forward = f"Name the model that it was trained on with {setting}=FOLDER_OR_HUB_ID."
    if not path:
        raise UserError(f"{adapter.setting}: {ADAPTER_CONFIG} of {adapter.path} names no model.\n{way_forward}")
    settings = ModelSettings(
        path=path,
        revision=revision,
        trust_remote_code=adapter.trust_remote_code,
        allow_pickle=adapter.allow_pickle or named["allow_pickle"],
    )
    try:
        return locate(settings, setting if named["path"] else adapter.setting)
    except UserError as error:
        raise type(error)(f"{error}\n{adapter.path} is an adapter. {way_forward}") from error


def adapter_tensors(adapter: Source) -> dict[str, list[int]]:
    """Their shapes, by the names that they have in the model."""
    return {name.removeprefix(_ADAPTER_PREFIX): shape for name, shape in tensor_shapes(adapter).items()}


def adapted_config(adapter: Source, base: Source) -> Row:
    """The labels are those of the head that the adapter brings."""
    shapes = adapter_tensors(adapter)
    rows = next((shapes[f"{head}.weight"][0] for head in _HEADS if f"{head}.weight" in shapes), None)
    return base.config if rows is None else with_labels(base.config, rows)


def tensor_shapes(model: Source, wanted: tuple[str, ...] = ()) -> dict[str, list[int]]:
    """Of all tensors, or the `wanted` ones. Missing or damaged weights give none: loading them says what is wrong."""
    try:
        entry = model.weights_file()
        files = {entry}
        if entry.endswith(".json"):
            places = read_json(model.optional_file(entry) or Path(entry))["weight_map"]
            files = {Path(file).name for name, file in places.items() if not wanted or name in wanted}
        found = {name: shape for file in sorted(files) for name, shape in _shapes_in(model, file).items()}
    except HubError:
        raise
    except Exception:  # each file format raises types of its own
        return {}
    return {name: shape for name, shape in found.items() if not wanted or name in wanted}


def _shapes_in(model: Source, name: str) -> dict[str, list[int]]:
    from safetensors import safe_open

    if (file := model.optional_file(name)) is None:
        raise (HubError if model.commit else UserError)(f"{model.setting}: can't get {name} from {model.path}.")
    if name.endswith(".safetensors"):
        with safe_open(file, "numpy") as opened:
            return {key: opened.get_slice(key).get_shape() for key in opened.offset_keys()}
    import torch

    return {key: list(tensor.shape) for key, tensor in torch.load(file, "meta", weights_only=True).items()}


def _nested(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _nested(value)
