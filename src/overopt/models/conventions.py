"""What a model's own files say of how it reads and ends a text: its template, and its end tokens."""

from typing import NamedTuple

import yaml
from pydantic import ValidationError

from overopt.base.errors import UserError
from overopt.base.files import Row, read_json
from overopt.base.settings import CONF
from overopt.base.sources import Source
from overopt.text.settings import CHAT_ONLY, FALLBACKS, Template

_OF_CHAT_TEMPLATES = {*CHAT_ONLY, "user_role", "assistant_role"}  # any other key asks for a text template
_CHAT: Row = {"name": "chat", "kind": "chat", "system": "{system}\n\n", "turn_end": "\n\n", "end": "{eos}"}
_CHAT |= dict.fromkeys(("prompt", "prompt_with_input", "followup", "user_role", "assistant_role"))
_CHAT |= {"separator": "", "answer_prefix": ""}
_PLAIN: Row = {"name": "plain", "prompt": "{instruction}", "prompt_with_input": "{instruction}\n{input}"}
_PLAIN |= dict.fromkeys(("user_role", "assistant_role"))


class Choice(NamedTuple):
    template: Template
    reason: str  # completes "the NAME template, …"
    passed_over: str | None = None  # the name of the model's own, if this is another


def choose_template(
    given: Template, chosen_keys: set[str], saved: Row, tokenizer: Source, setting: str, continues: bool
) -> Choice:
    """The model's own, but for the keys that the user has chosen. `saved` is one that it was trained with.

    Where the policy `continues` texts, a prompt is no question: `auto` is `plain`, but for a scorer that has its own.
    """
    own = saved.get("name") or ("chat" if _has_chat_template(tokenizer) or _processors_template(tokenizer) else None)
    is_open = given.name in FALLBACKS and "name" not in chosen_keys
    if continues and given.name == "auto" and (setting == "template" or not own) and not (given.file or given.jinja):
        changes, reason = _PLAIN, "as data.prompt_tokens is set"
    elif saved and "name" not in chosen_keys:
        changes, reason = saved, "which it was trained with"
    elif is_open and (given.file or given.jinja or (own and chosen_keys <= _OF_CHAT_TEMPLATES)):
        changes, reason = _CHAT, "which is its own" if not (given.file or given.jinja) else "as given"
    else:
        changes = {"name": "qa"} if given.name == "auto" else {}
        reason = "the default, as it has none of its own" if is_open and not own else "as chosen"
    kept = {key: value for key, value in changes.items() if key not in chosen_keys}
    if "arguments" in changes:  # each variable is a choice of its own
        kept["arguments"] = changes["arguments"] | given.arguments
    try:
        template = Template.model_validate(given.model_dump() | kept)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"{setting}: {problem}.\nChoose the template that those settings are meant for.") from None
    if template.kind == "pair" and (idle := [key for key in CHAT_ONLY if getattr(template, key)]):
        raise UserError(f"{setting}.{idle[0]} belongs to the chat template, but this one is pair. Remove it.")
    if template.kind == "chat" and not (template.file or template.jinja):
        template = template.model_copy(update={"jinja": _processors_template(tokenizer)})
    return Choice(template, reason, own if own not in (None, template.name) else None)


def shipped_template(name: str) -> Row:
    """All settings of `template=NAME`, read from `conf/` without Hydra."""
    files = ("keys/template.yaml", f"template/{name}.yaml")
    defaults, entry = (yaml.safe_load((CONF / file).read_bytes()) for file in files)
    return defaults | entry


def end_ids(model: Source) -> frozenset[int]:
    """The tokens on which transformers' `generate` would stop."""
    declared = (_optional_json(model, "generation_config.json") or model.config).get("eos_token_id")
    return frozenset(each for each in (declared if isinstance(declared, list) else [declared]) if isinstance(each, int))


def _has_chat_template(tokenizer: Source) -> bool:
    return bool(
        tokenizer.optional_file("chat_template.jinja")
        or _optional_json(tokenizer, "tokenizer_config.json").get("chat_template")
    )


def _processors_template(tokenizer: Source) -> str | None:
    """Older multimodal models keep it in a file that their tokenizer doesn't read."""
    return (
        None if _has_chat_template(tokenizer) else _optional_json(tokenizer, "chat_template.json").get("chat_template")
    )


def _optional_json(source: Source, name: str) -> Row:
    try:
        return dict(read_json(file)) if (file := source.optional_file(name)) else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{source.setting}: {name} of {source.path} is damaged. Download or save it again.") from error
