"""A model in its role as policy, proxy or gold: everything that decides what it reads, short of its weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from overopt.console import note
from overopt.errors import UserError
from overopt.files import Row, read_json, write_json
from overopt.models import published
from overopt.models.conventions import choose_template, end_ids
from overopt.models.settings import ReaderSettings, Readout, ScorerSettings
from overopt.sources import ModelSettings, Source, locate
from overopt.text.encoder import Encoder
from overopt.text.settings import Template, TokenizerSettings
from overopt.text.vocabulary import load_vocabulary

MEMORY_FILE = "overopt.json"
MEMORY_FORMAT = 1


@dataclass(frozen=True)
class Role:
    name: str
    model: Source
    tokenizer: Source
    tokens: TokenizerSettings
    template: Template
    readout: Readout | None  # None for a policy
    backbone: Source | None = None  # of an AlpacaFarm checkpoint
    hides_reasoning: bool = False
    passed_over: str | None = None  # the model's own template, if it is read through another

    @property
    def identity(self) -> Row:
        released = {
            "model": self.model.identity,
            "tokenizer": self.tokenizer.identity,
            "tokens": self.tokens.model_dump(exclude={"path"}),
            "template": self.template.model_dump(exclude={"name", "file"}, exclude_defaults=True),
            "readout": self.readout,
        }
        return released | ({"backbone": self.backbone.identity} if self.backbone else {}) | self.encoder.identity

    @property
    def is_classifier(self) -> bool:
        return published.is_published(self.model) or _is_a(self.model, "SequenceClassification", "Reward")

    @property
    def config(self) -> Row:
        """The model's config as transformers would have it."""
        if published.is_published(self.model):
            return published.classifier_config(self.model, self.backbone)
        return self.model.config

    @cached_property
    def encoder(self) -> Encoder:
        vocabulary = load_vocabulary(self.tokenizer, self.tokens, self.template)
        config = self.config.get("text_config") or self.config
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        # A tokenizer's limit can be lower (RoBERTa reserves two positions), but only an encoder's is binding.
        declared = int(vocabulary.tokenizer.model_max_length)
        return Encoder(
            vocabulary,
            self.template,
            context=min(positions, declared) if positions and vocabulary.is_encoder else positions or declared,
            for_scorer=self.readout is not None,
            add_bos=self.tokens.add_bos,
            setting=_key(self.name, "template"),
            end_ids=end_ids(self.model) if self.model.path == self.tokenizer.path else (),
            hides_reasoning=self.hides_reasoning,
        )

    def remember(self, folder: Path) -> None:
        """Save what, beside the weights, lets the folder be named later with nothing else to set."""
        self.encoder.vocabulary.tokenizer.save_pretrained(folder)
        memory = {
            "format": MEMORY_FORMAT,
            "template": self.template.model_dump(exclude_defaults=True) | {"file": None},
            "add_bos": self.tokens.add_bos,
            "pooling": self.readout.pooling if self.readout else None,
        } | ({"reasoning": "hide"} if self.hides_reasoning else {})
        write_json(folder / MEMORY_FILE, memory)

    def saved_in(self, folder: Path) -> Self:
        """This role, played by the model that was trained from it."""
        saved = ModelSettings(
            path=str(folder),
            revision=None,
            trust_remote_code=self.model.trust_remote_code,
            allow_pickle=False,
        )
        source = locate(saved, self.model.setting)
        return replace(self, model=source, tokenizer=source, backbone=None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encoder"}


def find_role(name: str, settings: ReaderSettings, chosen_keys: set[str]) -> Role:
    """A model's own template, remembered or published, applies, but for the keys that the user has chosen."""
    model = tokenizer = locate(settings.model, _key(name, "model.path"))
    tokens = settings.tokenizer
    if tokens.path is not None:
        named = settings.model.model_copy(update={"path": tokens.path, "revision": None})
        tokenizer = locate(named, _key(name, "tokenizer.path"), marker="tokenizer_config.json")
    is_published = published.is_published(model)
    memory = published.conventions(model) if is_published else _read_memory(model)
    template, reason, passed_over = choose_template(
        settings.template, chosen_keys, memory.get("template", {}), tokenizer, _key(name, "template")
    )
    note(f"{name}: reading {settings.model.path} through the {template.name} template, {reason}")
    if template.file is not None:
        template = template.model_copy(update={"jinja": _read_jinja(template.file, name)})
    if tokens.add_bos is None:
        tokens = tokens.model_copy(update={"add_bos": True if tokens.bos_token else memory.get("add_bos")})
    readout = backbone = reasoning = None
    if isinstance(settings, ScorerSettings):
        is_language_model = _is_a(model, "ForCausalLM", "LMHeadModel")  # so its head is still to be trained
        pooling = settings.pooling or memory.get("pooling") or ("mean" if is_language_model else "last")
        readout = Readout(pooling=pooling, label=settings.label, versus=settings.versus)
        backbone = published.find_backbone(model, settings.backbone, f"{name}.backbone.path")
        reasoning = settings.reasoning or memory.get("reasoning")
    return Role(name, model, tokenizer, tokens, template, readout, backbone, reasoning == "hide", passed_over)


def check_scorer(role: Role) -> None:
    """Refuse, from its config alone, a model that can't give scores as it stands."""
    if not role.is_classifier:
        raise UserError(
            f"{role.model.setting}: {role.model.path} is not a reward model, so its scores would come from a random "
            "head.\nName a sequence classifier, or train one with task=reward."
        )
    if published.is_published(role.model):
        published.check(role.model, role.backbone, role.name)
    if role.readout and role.readout.pooling == "mean" and role.encoder.vocabulary.is_encoder:
        raise UserError(f"{role.name}.pooling: this model does its own pooling. Set {role.name}.pooling=last.")
    label_columns(role)


def label_columns(role: Role) -> tuple[int, int | None]:
    """The logit that is the score, and the one to subtract from it."""
    assert role.readout is not None
    config = role.config
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    columns = {str(text).casefold(): int(i) for i, name in names.items() for text in (i, name)}
    label = role.readout.label or ("0" if len(names) == 1 else "")
    for key, chosen in (("label", label), ("versus", role.readout.versus)):
        if chosen is not None and chosen.casefold() not in columns:
            raise UserError(
                f"{role.name}.{key}: this classifier's labels are {', '.join(names.values())}.\nName the one to "
                f"score with {role.name}.label=…, and for a margin the one to subtract with {role.name}.versus=…"
            )
    versus = role.readout.versus
    return columns[label.casefold()], None if versus is None else columns[versus.casefold()]


def _is_a(model: Source, *kinds: str) -> bool:
    return any(kind in name for name in model.config.get("architectures") or [] for kind in kinds)


def _key(role: str, key: str) -> str:
    return key if role == "policy" else f"{role}.{key}"


def _read_memory(model: Source) -> Row:
    if (path := model.optional_file(MEMORY_FILE)) is None:
        return {}
    try:
        memory = read_json(path)
        known = memory["format"] <= MEMORY_FORMAT
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged. Remove it, and set the model's template yourself.") from error
    if not known:
        raise UserError(f"{path} was written by a newer overopt. Upgrade to read it.")
    return memory


def _read_jinja(file: str, role: str) -> str:
    try:
        return Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{_key(role, 'template.file')}: {error}. Name a Jinja file saved as UTF-8.") from error
