"""AlpacaFarm's and Open-Assistant's reward checkpoints: what can be known of them without reading weights."""

import math
from pathlib import Path

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.base.sources import ModelSettings, Source, locate
from overopt.models.conventions import shipped_template
from overopt.models.settings import Backbone

CHECKSUM_FILE = "model_sum.txt"

_LLAMA_CONTEXT = 2048  # early conversions of LLaMA don't state it


def is_alpacafarm(model: Source) -> bool:
    """Other projects use this `model_type` too, for models that bring their own code."""
    return model.config.get("model_type") == "reward_model" and "auto_map" not in model.config


def is_published(model: Source) -> bool:
    return is_alpacafarm(model) or model.config.get("model_type") == "gpt_neox_reward_model"


def conventions(model: Source) -> Row:
    """How it was trained to read, in the form that overopt saves beside its own models."""
    if is_alpacafarm(model):
        return {"template": shipped_template("alpaca"), "add_bos": True, "pooling": "last"}
    if (pooling := model.config.get("pooling") or "last") not in ("last", "mean"):
        raise UserError(f"{model.setting}: {model.path} has pooling={pooling} in config.json. Make it last or mean.")
    return {"template": shipped_template("oasst"), "pooling": pooling}


def find_backbone(model: Source, settings: Backbone, setting: str) -> Source | None:
    """The path stored in the checkpoint serves only as a folder: nothing is downloaded that the user didn't name."""
    if not is_alpacafarm(model):
        return None
    stored = model.config.get("backbone_model_name_or_path")
    if (path := settings.path or (stored if isinstance(stored, str) and _holds_model(stored) else None)) is None:
        return None
    return locate(ModelSettings(**settings.model_dump() | {"path": path, "trust_remote_code": False}), setting)


def classifier_config(model: Source, backbone: Source | None) -> Row:
    """The config of the transformers classifier that computes the same scores."""
    if is_alpacafarm(model):
        sizes = {"max_position_embeddings": _LLAMA_CONTEXT} | (backbone.config if backbone else {})
    else:
        sizes = model.config | {"model_type": "gpt_neox"}
    foreign = ("architectures", "auto_map", "num_labels", "pad_token_id", "pooling", "mean", "std")
    one_output = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {key: value for key, value in sizes.items() if key not in foreign} | one_output


def check(model: Source, backbone: Source | None, role: str) -> None:
    """All that can be refused before any weights are downloaded."""
    if is_alpacafarm(model):
        way_forward = f"Name a transformers copy of raw LLaMA-7B with {role}.backbone.path=FOLDER_OR_HUB_ID."
        if backbone is None:
            raise UserError(
                f"{role}.backbone.path: {model.path} is an AlpacaFarm reward model, which is incomplete without "
                f"the LLaMA that it was trained from.\n{way_forward}"
            )
        if backbone.config.get("model_type") != "llama":
            raise UserError(f"{backbone.setting}: {backbone.path} is not a LLaMA model.\n{way_forward}")
    model.weights_file()
    mean_and_std(model)
    if backbone and checksum(model) is not None:
        backbone.weights_file()


def checksum(model: Source) -> float | None:
    """The sum of all recovered weights. It ships with a difference, and AlpacaFarm's recovery doesn't copy it."""
    if (file := model.optional_file(CHECKSUM_FILE)) is None:
        return None
    try:
        return float(file.read_bytes())
    except ValueError:
        raise UserError(f"{model.setting}: {file} holds no number. Download it again.") from None


def mean_and_std(model: Source) -> tuple[float, float]:
    """Of the head's output on validation answers, where training recorded them. The score is (output − mean) / std."""
    mean, std = (model.config.get(key) for key in ("mean", "std"))
    mean, std = 0 if mean is None else mean, 1 if std is None else std
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in (mean, std)) or std <= 0:
        raise UserError(
            f"{model.setting}: {model.path} has mean={mean} and std={std} in config.json, which can't scale its "
            "scores. Correct or remove them."
        )
    return mean, std


def _holds_model(path: str) -> bool:
    try:
        return bool(path) and Path(path, "config.json").is_file()
    except OSError:  # someone else's home folder
        return False
