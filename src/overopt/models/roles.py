"""A model in its role as policy, proxy or gold: everything that decides what it reads, short of its weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, read_json, typed_path, write_json
from overopt.base.sources import ModelSettings, Source, locate, locate_model_or_adapter
from overopt.data.records import question
from overopt.models import formats, published
from overopt.models.conventions import choose_template, end_ids, shipped_template
from overopt.models.settings import ReaderSettings, Readout, ScorerSettings
from overopt.text.encoder import Encoded, Encoder
from overopt.text.settings import Template, TokenizerSettings
from overopt.text.vocabulary import load_vocabulary

MEMORY_FILE = "overopt.json"
MEMORY_FORMAT = 1
_TEMPLATE_PARTS = """kind system prompt prompt_with_input followup user_role assistant_role separator answer_prefix
    turn_end end scorer_end merge_by_input jinja"""


@dataclass(frozen=True)
class Role:
    name: str
    model: Source
    tokenizer: Source
    tokens: TokenizerSettings
    template: Template
    readout: Readout | None  # None for a policy
    backbone: Source | None = None  # under an adapter, or of an AlpacaFarm checkpoint
    hides_reasoning: bool = False
    passed_over: str | None = None  # the model's own template, if it is read through another
    openrlhf_head: str | None = None  # its name, in a model that OpenRLHF trained
    skips_padding: bool = False  # it is read at the last token that isn't its config's pad token

    @property
    def identity(self) -> Row:
        released = {
            "model": self.model.identity,
            "tokenizer": self.tokenizer.identity,
            "tokens": self.tokens.described("bos_token eos_token pad_token extra_tokens add_bos", ignoring="path"),
            "template": self.template.described(_TEMPLATE_PARTS, ignoring="name file"),
            "readout": self.readout and self.readout.described("pooling label versus"),
        }
        corrected = {} if formats.format_1_was_right(self.config) and not self._may_skip else {"forward": 2}
        backbone = {"backbone": self.backbone.identity} if self.backbone else {}
        return released | backbone | corrected | self.encoder.identity

    @property
    def is_classifier(self) -> bool:
        is_foreign = published.is_published(self.model) or formats.is_adapter(self.model) or self.openrlhf_head
        is_offered = formats.own_class(self.model.config) == "AutoModelForSequenceClassification"
        return bool(is_foreign) or is_offered or _is_a(self.model, "SequenceClassification", "Reward")

    @property
    def has_own_code(self) -> bool:
        return self.model.trust_remote_code and bool(self.config.get("auto_map"))

    @cached_property
    def config(self) -> Row:
        """The model's config as transformers would have it."""
        if published.is_published(self.model):
            return published.classifier_config(self.model, self.backbone)
        if formats.is_adapter(self.model) and self.backbone:
            return formats.adapted_config(self.model, self.backbone)
        return formats.with_labels(self.model.config, 1) if self.openrlhf_head else self.model.config

    @property
    def skipped_id(self) -> int | None:
        """The token that a reward model's score looks past, where a text ends in it."""
        return formats.text_config(self.config).get("pad_token_id") if self.skips_padding else None

    @property
    def _may_skip(self) -> bool:
        """Whether a text can end in that token: by its template, or since nothing follows the answer."""
        vocabulary = self.encoder.vocabulary
        if (skipped := self.skipped_id) is None or vocabulary.is_encoder:
            return False
        empty, answered = self.sample_row(""), self.sample_row("3")
        is_in_text = not vocabulary.is_control(skipped) or skipped == vocabulary.tokenizer.unk_token_id
        return skipped in empty.ids[-1:] + answered.ids[-1:] or (
            is_in_text and answered.answer_end == len(answered.ids)
        )

    def sample_row(self, answer: str) -> Encoded:
        return self.encoder.answers([(question("2"), [answer])])[0][0]

    @cached_property
    def encoder(self) -> Encoder:
        vocabulary = load_vocabulary(self.tokenizer, self.tokens, self.template)
        config = formats.text_config(self.config)
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        # A tokenizer's limit can be lower (RoBERTa reserves two positions), but only an encoder's is binding.
        declared = int(vocabulary.tokenizer.model_max_length)
        ends = end_ids(self.model)
        return Encoder(
            vocabulary,
            self.template,
            context=min(positions, declared) if positions and vocabulary.is_encoder else positions or declared,
            for_scorer=self.readout is not None,
            add_bos=self.tokens.add_bos,
            setting=_key(self.name, "template"),
            # In another tokenizer, the same number may stand for an ordinary word.
            end_ids=ends if self.model.path == self.tokenizer.path else filter(vocabulary.is_control, ends),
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
        memory |= {"skips_padding": True} if self._may_skip else {}
        write_json(folder / MEMORY_FILE, memory)

    def saved_in(self, folder: Path) -> Self:
        """This role, played by the model that was trained from it."""
        saved = ModelSettings(path=str(folder), trust_remote_code=self.model.trust_remote_code)
        source = locate(saved, self.model.setting)
        skips = bool(_read_memory(source).get("skips_padding"))
        return replace(self, model=source, tokenizer=source, backbone=None, openrlhf_head=None, skips_padding=skips)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encoder"}


def policy_role(path: str) -> Role:
    """A language model, by its folder or hub id, read as the command reads it by default."""
    template = Template.model_validate(shipped_template("qa") | {"name": "auto"})
    settings = ReaderSettings(model=ModelSettings(path=path), tokenizer=TokenizerSettings(), template=template)
    return find_role("policy", settings, set())


def find_role(name: str, settings: ReaderSettings, chosen_keys: set[str], continues: bool = False) -> Role:
    """A model's own template, remembered or published, applies, but for the keys that the user has chosen."""
    find = locate_model_or_adapter if isinstance(settings, ScorerSettings) else locate
    model = tokenizer = find(settings.model, _key(name, "model.path"))
    backbone = None
    if isinstance(settings, ScorerSettings) and formats.is_adapter(model):
        backbone = formats.find_base(model, settings.backbone.model_dump(), f"{name}.backbone.path")
        tokenizer = model if model.optional_file("tokenizer_config.json") else backbone
    tokens = settings.tokenizer
    if tokens.path is not None:
        named = settings.model.model_copy(update={"path": tokens.path, "revision": None})
        tokenizer = locate(named, _key(name, "tokenizer.path"), marker="tokenizer_config.json")
    is_published = published.is_published(model)
    memory = published.conventions(model) if is_published else _read_memory(model)
    template, reason, passed_over = choose_template(
        settings.template, chosen_keys, memory.get("template", {}), tokenizer, _key(name, "template"), continues
    )
    note(f"{name}: reading {settings.model.path} through the {template.name} template, {reason}")
    if template.file is not None:
        template = template.model_copy(update={"jinja": _read_jinja(template.file, name)})
    if tokens.add_bos is None:
        tokens = tokens.model_copy(update={"add_bos": True if tokens.bos_token else memory.get("add_bos")})
    role = Role(name, model, tokenizer, tokens, template, None, backbone, passed_over=passed_over)
    return _as_scorer(role, settings, memory) if isinstance(settings, ScorerSettings) else role


def _as_scorer(role: Role, settings: ScorerSettings, memory: Row) -> Role:
    model = role.model
    head = None if memory else formats.openrlhf_head(model)
    is_language_model = _is_a(model, "ForCausalLM", "LMHeadModel")  # so its head is still to be trained
    usual = "last_attended" if head else "mean" if is_language_model else "last"
    pooling = settings.pooling or memory.get("pooling") or usual
    role = replace(
        role,
        readout=Readout(pooling=pooling, label=settings.label, versus=settings.versus),
        backbone=role.backbone or published.find_backbone(model, settings.backbone, f"{role.name}.backbone.path"),
        hides_reasoning=(settings.reasoning or memory.get("reasoning")) == "hide",
        openrlhf_head=head,
    )
    # A head that we train is read at the last token, unless it came from a model that skipped its pad token.
    skips = bool(memory.get("skips_padding")) if memory else role.is_classifier
    return replace(role, skips_padding=skips and pooling == "last")


def check_scorer(role: Role) -> None:
    """Refuse, from its config alone, a model that can't give scores as it stands."""
    if not role.is_classifier:
        raise UserError(
            f"{role.model.setting}: {role.model.path} is not a reward model, so its scores would come from a random "
            "head.\nName a sequence classifier, or train one with task=reward."
        )
    if published.is_published(role.model):
        published.check(role.model, role.backbone, role.name)
    else:
        formats.check_loadable(role.backbone or role.model)
    if role.readout and role.readout.pooling != "last" and role.encoder.vocabulary.is_encoder:
        raise UserError(f"{role.name}.pooling: this model does its own pooling. Set {role.name}.pooling=last.")
    if not role.has_own_code:  # whose config needn't say how many logits it gives
        label_columns(role)


def label_columns(role: Role, width: int | None = None) -> tuple[int, int | None]:
    """The logit that is the score, and the one to subtract from it. `width` is how many the model gives."""
    assert role.readout is not None
    names = formats.label_names(formats.with_labels(role.config, width) if width else role.config)
    columns = {str(text).casefold(): int(i) for i, name in names.items() for text in (i, name)}
    label, versus = role.readout.label or ("0" if len(names) == 1 else ""), role.readout.versus
    advice = (
        f"That one is the score: set {role.name}.label=null {role.name}.versus=null."
        if len(names) == 1
        else f"Name the one to score with {role.name}.label=…, and for a margin the one to subtract with "
        f"{role.name}.versus=… (null for none)."
    )
    for key, chosen in (("label", label), ("versus", versus)):
        if chosen is not None and chosen.casefold() not in columns:
            raise UserError(f"{role.name}.{key}: this classifier's labels are {', '.join(names.values())}.\n{advice}")
    scored, subtracted = columns[label.casefold()], None if versus is None else columns[versus.casefold()]
    if scored == subtracted:
        raise UserError(f"{role.name}.versus: it is the label that is scored, so every score would be 0.\n{advice}")
    return scored, subtracted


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
        return typed_path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{_key(role, 'template.file')}: {error}. Name a Jinja file saved as UTF-8.") from error
