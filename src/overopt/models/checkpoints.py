"""A folder of checkpoints from another trainer, found and checked without loading their weights."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, typed_path
from overopt.base.sources import ADAPTER_CONFIG, ModelSettings, Source, locate
from overopt.base.stamps import files_digest
from overopt.models import formats, saving
from overopt.models.roles import Role

_FULL, _ADAPTER = "config.json", ADAPTER_CONFIG
_PLACES = ("", "actor/lora_adapter", "actor/huggingface", "actor", "huggingface")  # in a step's folder; verl nests it
# In this order, so that checkpoint-epoch1-step500 is 500. Any other number, as in final-v2, is no step.
_STEPS = (r"(?:steps?|iter(?:ation)?)[-_=]?(\d+)", r"(?:checkpoint|ckpt|epoch)[-_=]?(\d+)", r"^(\d+)$")
_DRAFTS = ("tmp-", ".")  # how the names begin that trainers and rsync write under
_SHAPE = (
    "model_type",
    "hidden_size",
    "n_embd",
    "num_hidden_layers",
    "n_layer",
    "intermediate_size",
    "num_attention_heads",
    "n_head",
)
_NAME_THE_START = "Name the model that training started from with model.path=…"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    source: Source
    is_adapter: bool
    is_corrected: bool = False  # format 1 may have stored wrong results for it
    stamp: saving.Stamp = frozenset()  # of its files, when it was found

    @cached_property
    def identity(self) -> Row:
        folder = Path(self.source.path)
        corrected = {"forward": 2} if self.is_corrected else {}
        return {"step": self.step, "content": files_digest(folder, saving.model_files(folder))} | corrected

    @property
    def was_rewritten(self) -> bool:
        """Files that were only removed don't count: what was read from them is still right."""
        return not saving.stamp(saving.model_files(Path(self.source.path))) <= self.stamp


class CheckpointFolder:
    """A trainer's output, which may be written to meanwhile. `initial` is step 0, and the reference of the KL.

    If it `is_watched`, it may be empty, and whatever isn't ready is left for a later look.
    """

    def __init__(self, path: str, initial: Role, precision: str, is_watched: bool = False) -> None:
        self.root, self._path = typed_path(path), path
        self._initial, self._precision, self._is_watched = initial, precision, is_watched
        self._known: dict[Path, Checkpoint] = {}  # hashing weights takes long
        self._stamps: dict[Path, saving.Stamp] = {}  # of all files of a step, at the last look
        self._said: set[str] = set()
        self.is_being_written = False

    def look(self) -> list[Checkpoint]:
        """Those that can be read now, in the order of the numbers in their names."""
        if not self.root.is_dir() and (self.root.exists() or not self._is_watched):
            raise UserError(
                f"method.path: {self._path} is not a folder. Name the one that holds checkpoint-10, checkpoint-20…"
            )
        self.is_being_written, found = False, list[Checkpoint]()
        for step, folder, model in sorted(self._numbered()):
            if checkpoint := self._read(step, folder, model, is_first=not found):
                found.append(checkpoint)
        if not found and not self._is_watched:
            raise UserError(
                f"method.path: {self._path} has no folders like checkpoint-10 or step_10 with a {_FULL} or an "
                f"{_ADAPTER}.\n"
                + (
                    "It is one model: name the folder above it."
                    if _model_in(self.root)
                    else "Name the trainer's output."
                )
            )
        for first, second in pairwise(found):
            if first.step == second.step:
                raise UserError(f"method.path: {first.source.path} and {second.source.path} are one step. Rename one.")
        return found

    def _numbered(self) -> Iterator[tuple[int, Path, Path]]:
        for folder in saving.listed(self.root, "*"):
            if not folder.is_dir() or folder.name.startswith(_DRAFTS):
                continue
            number = next(filter(None, (re.search(pattern, folder.name, re.IGNORECASE) for pattern in _STEPS)), None)
            original = self.root / re.sub(r"^best[-_]", "", folder.name)
            if (model := _model_in(folder)) is None:
                if number:
                    self._leave_out(folder, f"it has no {_FULL} or {_ADAPTER}")
            elif original != folder and _model_in(original):
                self._leave_out(folder, f"it is a copy of {original.name}")
            elif number and (step := int(number[1])):
                yield step, folder, model
            else:
                self._leave_out(folder, "step 0 is model.path" if number else "no step number")

    def _read(self, step: int, folder: Path, model: Path, is_first: bool) -> Checkpoint | None:
        own, whole = saving.stamp(saving.model_files(model)), saving.stamp(saving.listed(folder, "**/*"))
        if (known := self._known.get(model)) and known.stamp == own:
            return known
        is_quiet, self._stamps[folder] = self._stamps.get(folder) == whole, whole
        if self._is_watched and not is_quiet and not saving.is_marked_done(model):
            self.is_being_written = True
            return None
        if (self._is_watched or _has_weights(model)) and not saving.is_whole(model):
            self._leave_out(folder, "its weights are missing or incomplete" + " so far" * self._is_watched)
            return None
        try:
            checkpoint = replace(_checkpoint(step, model, self._initial, self._precision), stamp=own)
            if is_first:
                _check_start(checkpoint, self._initial)
            _ = checkpoint.identity
        except (UserError, OSError, ValueError):
            if whole and saving.stamp(saving.listed(folder, "**/*")) == whole:
                raise
            checkpoint = None
        if checkpoint is None or saving.stamp(saving.model_files(model)) != own:
            self._leave_out(folder, "it changed while it was read")
            return None
        self._known[model] = checkpoint
        return checkpoint

    def _leave_out(self, folder: Path, reason: str) -> None:
        if (message := f"method.path: leaving out {folder.name}: {reason}") not in self._said:
            self._said.add(message)
            note(message)


def _model_in(folder: Path) -> Path | None:
    places = [folder / place for place in _PLACES]
    described = [place for place in places if (place / _FULL).is_file() or (place / _ADAPTER).is_file()]
    return next(iter([place for place in described if _has_weights(place)] or described), None)


def _has_weights(folder: Path) -> bool:
    return bool(saving.weight_files(folder))


def _checkpoint(step: int, folder: Path, initial: Role, precision: str) -> Checkpoint:
    is_adapter, trust = (folder / _ADAPTER).is_file(), initial.model
    if not _has_weights(folder):
        raise UserError(
            f"method.path: {folder} has a config but no weights.\nHave the trainer save them in transformers' format "
            "(verl: hf_model in its checkpoints' save_contents), or merge its shards into this folder."
        )
    if not trust.allow_pickle and not any(folder.glob("*.safetensors")):
        raise UserError(
            f"method.path: {folder} has no safetensors weights.\n"
            "If it has only pickled (.bin) weights that you trust, set model.allow_pickle=true."
        )
    settings = ModelSettings(
        path=str(folder), revision=None, trust_remote_code=trust.trust_remote_code, allow_pickle=trust.allow_pickle
    )
    source = locate(settings, "method.path", marker=_ADAPTER if is_adapter else _FULL)
    if is_adapter:
        formats.check_adapter(source)
        return Checkpoint(step, source, True, precision != "fp32" or _may_adapt_tied_weights(source, initial))
    formats.check_loadable(source)
    # A multimodal model's config may leave out its language model's default sizes.
    is_wrapped = "text_config" in source.config or "text_config" in initial.config
    for key in _SHAPE:
        own, wanted = (formats.text_config(config).get(key) for config in (source.config, initial.config))
        if own != wanted and not (is_wrapped and None in (own, wanted)):
            raise UserError(
                f"method.path: {folder} has {key} {own}, and {initial.model.path} has {wanted}.\n{_NAME_THE_START}"
            )
    return Checkpoint(step, source, False, not formats.format_1_was_right(source.config))


def _may_adapt_tied_weights(adapter: Source, initial: Role) -> bool:
    """The embeddings and the output layer belong to no numbered layer."""
    outside = (name for name in formats.adapter_tensors(adapter) if not re.search(r"\.\d+\.", name))
    return initial.config.get("tie_word_embeddings", True) and any("lora_" in name for name in outside)


def _check_start(first: Checkpoint, initial: Role) -> None:
    """A wrong reference gives a plausible, wrong KL, so whatever a checkpoint says of its origin is compared."""
    base = first.source.config.get("base_model_name_or_path")
    if base and Path(base).name != Path(initial.model.path).name:
        note(f"warning: the adapters were trained on {base}, not on {initial.model.path}. {_NAME_THE_START}")
    if first.source.optional_file("tokenizer.json"):
        from transformers import AutoTokenizer

        tokenizer = first.source.load(AutoTokenizer)
        differing = tokenizer.get_vocab().items() ^ initial.encoder.vocabulary.tokenizer.get_vocab().items()
        if tokens := sorted({token for token, _ in differing} - {tokenizer.pad_token}):
            raise UserError(
                f"method.path: the tokenizer of {first.source.path} differs from the policy's, as in {tokens[0]!r}.\n"
                f"{_NAME_THE_START}, and its tokenizer with tokenizer.path=…"
            )
