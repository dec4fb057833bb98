"""Settings of templates, tokenizers and length limits."""

import datetime
from string import Formatter
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from overopt.base.settings import Filled, Settings

FALLBACKS = ("auto", "pair")  # the default entries, which give way to a model's own chat template
CHAT_ONLY = ("file", "jinja", "arguments", "date")

# apply_chat_template would take these for its own parameters.
_NOT_VARIABLES = {"conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message"}
_NOT_VARIABLES |= {"tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "strftime_now"}
_MARKERS = {"bos", "eos", "user_role", "assistant_role"}
_FIELDS_OF_PART = {
    "system": {"system"},
    "prompt": {"instruction"},
    "prompt_with_input": {"instruction", "input"},
    "followup": {"instruction"},
    "turn_end": set(),
    "end": set(),
    "scorer_end": set(),
}


class Template(Settings):
    name: str
    kind: Literal["text", "pair", "chat"]
    system: str
    prompt: str | None
    prompt_with_input: str | None
    followup: str | None
    user_role: str | None
    assistant_role: str | None
    separator: str
    answer_prefix: str
    turn_end: str
    end: str
    scorer_end: str | None
    merge_by_input: bool
    file: Filled | None
    jinja: str | None
    arguments: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    date: str | None = None

    @field_validator("arguments")
    @classmethod
    def _are_variables(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if taken := _NOT_VARIABLES & arguments.keys():
            raise ValueError(f"overopt sets {min(taken)} itself. Remove it")
        return arguments

    @field_validator("date")
    @classmethod
    def _is_a_day(cls, date: str | None) -> str | None:
        try:
            return None if date is None else datetime.date.fromisoformat(date).isoformat()
        except ValueError:
            raise ValueError("write the day as YYYY-MM-DD") from None

    @model_validator(mode="after")
    def _keeps_every_field(self) -> Self:
        if self.kind == "chat":
            if self.separator or self.answer_prefix or self.prompt or self.prompt_with_input:
                raise ValueError("a chat template writes all of its own text. Give another with `file`")
            return self
        if self.name not in FALLBACKS and any(getattr(self, key) for key in CHAT_ONLY):
            raise ValueError(
                f"`file`, `jinja`, `arguments` and `date` belong to the chat template, but this one is {self.name}"
            )
        if self.prompt is None or self.prompt_with_input is None:
            raise ValueError("`prompt` and `prompt_with_input` must both be set")
        for part, needed in _FIELDS_OF_PART.items():
            if (text := getattr(self, part)) is not None:
                _check_fields(part, text, needed)
        for role in ("user_role", "assistant_role"):
            if (getattr(self, role) is not None) != (f"{{{role}}}" in self.prompt):
                raise ValueError(f"`{role}` and {{{role}}} in `prompt` go together, and {self.name} has only one")
        return self


def _check_fields(part: str, text: str, needed: set[str]) -> None:
    found = {
        name + (f":{spec}" if spec else "") + (f"!{conversion}" if conversion else "")
        for _, name, spec, conversion in Formatter().parse(text)
        if name is not None
    }
    if unknown := found - needed - _MARKERS:
        allowed = ", ".join(f"{{{name}}}" for name in sorted(needed | _MARKERS))
        raise ValueError(f"`{part}` holds {{{min(unknown)}}}; it can use {allowed}, and {{{{ for a brace")
    if missing := needed - found:
        raise ValueError(f"`{part}` lacks {{{min(missing)}}}, so the model would never see that text; add it")


class TokenizerSettings(Settings):
    path: Filled | None = None
    bos_token: Filled | None = None
    eos_token: Filled | None = None
    pad_token: Filled | None = None
    extra_tokens: tuple[Filled, ...] = ()
    add_bos: bool | None = None


class Limits(Settings):
    min_length: NonNegativeInt = 0
    max_length: PositiveInt = 2048
    max_prompt_length: PositiveInt = 512
    overlong: Literal["cut", "drop", "window"] = "cut"
    truncation: Literal["keep_end", "keep_start", "answer"] = "keep_end"
    stride: PositiveInt | None = None

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.max_length < 4:
            raise ValueError("`max_length` must be at least 4, to hold a prompt and an answer")
        if self.min_length > self.max_length:
            raise ValueError(f"`min_length` ({self.min_length}) is above `max_length` ({self.max_length})")
        return self
