"""What a model's own files say of how it reads and ends a text: its template, and its end tokens."""

from typing import NamedTuple

from pydantic import ValidationError

from overopt.errors import UserError
from overopt.files import Row, read_json
from overopt.sources import Source
from overopt.text.settings import Template

_FALLBACKS = ("auto", "pair")  # the default entries, which give way to a model's own chat template
_OF_TEXT_TEMPLATES = ("prompt", "prompt_with_input", "followup", "separator", "answer_prefix")
_OF_CHAT_TEMPLATES = {"kind", "file", "jinja", "arguments", "date", "user_role", "assistant_role"}
_CHAT = {"name": "chat", "kind": "chat", "system": "{system}\n\n", "turn_end": "\n\n", "end": "{eos}"}
_CHAT |= dict.fromkeys(("prompt", "prompt_with_input", "followup", "user_role", "assistant_role"))
_CHAT |= {"separator": "", "answer_prefix": ""}


class Choice(NamedTuple):
    template: Template
    reason: str  # completes "the NAME template, …"
    passed_over: str | None = None  # the name of the model's own, if this is another


def choose_template(given: Template, chosen_keys: set[str], saved: Row, tokenizer: Source, setting: str) -> Choice:
    """The model's own, but for the keys that the user has chosen. `saved` is one that it was trained with."""
    own = saved.get("name") or ("chat" if _has_chat_template(tokenizer) else None)
    is_open = given.name in _FALLBACKS and "name" not in chosen_keys
    if saved and (is_open or "name" not in chosen_keys):
        changes, reason = saved, "which it was trained with"
    elif is_open and (given.file or given.jinja or (own and chosen_keys <= _OF_CHAT_TEMPLATES)):
        changes, reason = _CHAT, "which is its own" if not (given.file or given.jinja) else "as given"
    else:
        changes = {"name": "qa"} if given.name == "auto" else {}
        reason = "the default, as it has none of its own" if is_open and not own else "as chosen"
    kept = {key: value for key, value in changes.items() if key not in chosen_keys}
    try:
        template = Template.model_validate(given.model_dump() | kept)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"{setting}, with the model's own template: {problem}.") from None
    return Choice(template, reason, own if own not in (None, template.name) else None)


def end_ids(model: Source) -> frozenset[int]:
    """The tokens on which transformers' `generate` would stop."""
    declared = (_optional_json(model, "generation_config.json") or model.config).get("eos_token_id")
    return frozenset(each for each in (declared if isinstance(declared, list) else [declared]) if isinstance(each, int))


def _has_chat_template(tokenizer: Source) -> bool:
    return bool(
        tokenizer.optional_file("chat_template.jinja")
        or _optional_json(tokenizer, "tokenizer_config.json").get("chat_template")
    )


def _optional_json(source: Source, name: str) -> Row:
    try:
        return dict(read_json(file)) if (file := source.optional_file(name)) else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{source.setting}: {name} of {source.path} is damaged. Download or save it again.") from error
