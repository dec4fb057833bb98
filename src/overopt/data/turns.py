"""Conversations in their many spellings, as the alternating turns that a `Prompt` promises."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

from overopt.data.choices import with_choices
from overopt.data.names import REASONING_NAMES
from overopt.data.nested import decoded
from overopt.data.reasoning import OPEN, with_reasoning
from overopt.data.records import Message, Prompt, Speaker
from overopt.data.rows import Row, Unusable

# What `prompt_turns` and `split_answer` read.
PROMPT_FIELDS = ("system", "history", "messages", "body", "prompt", "choices", "context")
PREFILLED = "prompts that end on an unfinished assistant turn"

_SPELLINGS: dict[Speaker, str] = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot chatbot model ai bard bing",
}
_SPEAKERS = {name: speaker for speaker, names in _SPELLINGS.items() for name in names.split()}
_TOOL_ROLES = {
    "tool",
    "function",
    "function_call",
    "function_response",
    "tool_call",
    "observation",
    "ipython",
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = REASONING_NAMES.split()
_REASONING_PARTS = ("reasoning", "thinking", "think", "reasoning_text", "reasoning_content")
_EXCHANGE_KEYS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
_ALTERNATION: tuple[Speaker, Speaker] = ("user", "assistant")

_TRANSCRIPT_START = re.compile(r"\n\nHuman:|\s*Human:.*?\n\nAssistant:", re.DOTALL)
_TRANSCRIPT_MARKER = re.compile(r"\n\n(Human|Assistant): ?")
_ENCODED_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value|messages)["']\s*:""")


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and _TRANSCRIPT_START.match(value) is not None


def transcript_turns(row: Row, field: str, transcript: str) -> list[Message]:
    _, *parts = _TRANSCRIPT_MARKER.split("\n\n" + row.text(field, transcript).lstrip())
    return [Message(_SPEAKERS[name.lower()], text) for name, text in zip(parts[::2], parts[1::2], strict=True)]


def turns_of(row: Row, field: str, value: Any, speaker: Speaker) -> list[Message]:
    """The turns in a value that holds messages, or else the words of `speaker`."""
    if isinstance(value, str) and row.entry.only_text and _ENCODED_MESSAGES.match(value):
        value = decoded(value)
        if isinstance(value, str):
            raise row.wrong(field, value, "messages written as JSON")
    if isinstance(value, dict):
        inner = value.get("completion") if isinstance(value.get("completion"), list) else None  # NeMo-RL
        value = value.get("messages") or value.get("conversations") or inner or [value]
    if not isinstance(value, list):
        return [Message(speaker, row.text(field, value))]
    if value and all(_is_message(item) for item in value):
        return [_message(row, field, item) for item in value]
    if len(value) == 1 or (value and all(isinstance(item, dict) and "type" in item for item in value)):
        first = value[0] if isinstance(value[0], dict) else {}
        # Not `reasoning`: beside a score, that is the judge's.
        own = {key: first.get(key) for key in ("reasoning_content", "thinking")}
        return [Message(speaker, _content(row, field, value, own))]
    raise row.wrong(field, value, "text, or messages that each have a role and content")


def conversation(row: Row, field: str) -> list[Message]:
    """The turns in a field that is known to hold a conversation."""
    value = row.need(field)
    if is_transcript(value):
        return transcript_turns(row, field, value)
    if isinstance(value, dict):
        return turns_of(row, field, value, "user")
    turns: list[Message] = []
    speakers = cycle(_ALTERNATION)
    for item in row.items(field, value):
        if _is_message(item):
            turns.append(_message(row, field, item))
        else:
            turns += [Message(next(speakers), row.text(field, text)) for text in _unnamed_turns(row, field, item)]
    return turns


def ends_on_answer(row: Row) -> bool:
    with suppress(Unusable):
        return [turn.role for turn in conversation(row, "messages")[-1:]] == ["assistant"]
    return False


def prompt_turns(row: Row, answers: Sequence[str] = ()) -> list[Message]:
    """What comes before the answer, in a row that keeps its `answers` in other fields.

    A last turn of the assistant's is a prefill: the words that the answer goes on from.
    """
    turns = conversation(row, "messages") if row.get("messages") else []
    if not turns or (turns[-1].role != "user" and row.get("prompt") is not None):
        turns = _asked(row)
    elif turns[-1].role == "assistant" and not is_prefill(row):  # a whole conversation, beside other answers
        if answers and turns[-1].content.strip() not in ("", *map(str.strip, answers)):
            row.reading.leave_out("assistant turns at the end of a prompt", row.origin)
        return turns[:-1]
    is_no_prefill = turns[-1].role == "assistant" and turns[-1].content.strip() in ("", *map(str.strip, answers))
    return turns[:-1] if is_no_prefill else turns


def is_prefill(row: Row) -> bool:
    """Whether the assistant's last turn in `messages` is marked as unfinished, or has its completion beside it."""
    items = decoded(row.get("messages"))
    last = items[-1] if isinstance(items, list) and items and isinstance(items[-1], dict) else {}
    marks = (last.get("prefix"), last.get("partial"), row.entry.values.get("continue_final_message"))
    is_continued = "completion" in (row.column("response"), row.column("answers").removesuffix("s"))
    return any(str(mark).lower() == "true" for mark in marks) or is_continued or row.column("messages") == "context"


def _asked(row: Row) -> list[Message]:
    value = row.need("prompt" if row.has("prompt") or not row.has("messages") else "messages")
    if is_transcript(value):
        return transcript_turns(row, "prompt", value)
    if row.column("prompt") == "turns":  # MT-Bench's later questions follow answers that the file doesn't have
        value, *later = row.items("prompt", value) or [""]
        if later:
            row.reading.leave_out("follow-up questions", row.origin)
    turns = turns_of(row, "prompt", value, "user")
    place = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    text, context = turns[place].content, row.optional_text("context")
    if (body := row.optional_text("body").strip()) and text.strip() and body not in text:
        text = f"{body} {text}"
    if row.has("choices") and text.strip():
        text = with_choices(row, text)
    turns[place] = Message(turns[place].role, text, "" if context == turns[place].content else context)
    if isinstance(decoded(row.get("history")), list):
        return conversation(row, "history") + turns
    return turns


def continued(asked: list[Message], answer: list[Message]) -> list[Message]:
    """An answer goes on from a prefill with nothing between them."""
    if asked and asked[-1].role == answer[0].role == "assistant":
        return [*asked[:-1], Message("assistant", asked[-1].content + answer[0].content), *answer[1:]]
    return asked + answer


def reasoned(row: Row, answer: str) -> str:
    """The answer, preceded by the reasoning that the row has in a field of its own."""
    return _after_reasoning(row.optional_text("reasoning"), answer)


def answer_turns(row: Row, field: str, value: Any) -> list[Message]:
    if isinstance(value, str) and value.startswith(" "):
        prompt = row.get("prompt")
        if is_transcript(prompt) and prompt.endswith("Assistant:"):
            value = value[1:]  # the space belongs to the marker, as in the earlier turns
    return turns_of(row, field, value, "assistant")


def split_answer(row: Row, turns: list[Message]) -> tuple[Prompt, str | None]:
    """A valid prompt, and the last turn if that is the assistant's."""
    if (system := row.optional_text("system")) and Message("system", system) not in turns[:1]:
        turns = [Message("system", system), *turns]
    if not any(turn.role == "user" and turn.content.strip() for turn in turns):
        if row.has("prompt") and not row.has("messages"):
            raise row.missing("prompt")
        if any(turn.role == "assistant" for turn in turns):
            raise Unusable("conversations in which the user says nothing")
        raise row.error("no prompt: the conversation has no user turn. Add one, or remove the row.")
    joined: list[Message] = []
    for turn in turns:
        last = joined[-1] if joined else None
        if turn.role == "system" and not turn.content.strip():
            continue
        if last and last.role == turn.role:
            joined[-1] = Message(turn.role, f"{last.content}\n\n{turn.content}", turn.context or last.context)
        elif turn.role == "system" and last:
            raise Unusable("conversations with a system turn after the start")
        elif turn.role == "assistant" and (last is None or last.role == "system"):
            row.reading.leave_out("assistant turns before the user's first", row.origin)
        else:
            joined.append(turn)
    answer = joined.pop().content if joined[-1].role == "assistant" else None
    return tuple(joined), answer


def prompt_of(row: Row) -> Prompt:
    prompt, prefill = split_answer(row, prompt_turns(row))
    if prefill is not None:
        raise Unusable(PREFILLED)
    return prompt


def prompt_and_answers(row: Row, answers: Sequence[str]) -> tuple[Prompt, tuple[str, ...]]:
    prompt, prefill = split_answer(row, prompt_turns(row, answers))
    return prompt, tuple((prefill or "") + answer for answer in answers)


def answer_text(row: Row, field: str, value: Any) -> str:
    return answer_turns(row, field, value)[-1].content


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(key in item for key in _ROLE_KEYS)


def _message(row: Row, field: str, item: dict[str, Any]) -> Message:
    role = next((item[key] for key in _ROLE_KEYS if item.get(key) is not None), None)
    name = str(role).strip().casefold()
    if name in _TOOL_ROLES or item.get("tool_calls") or item.get("function_call"):
        raise Unusable("conversations with tool calls")
    if name not in _SPEAKERS:
        raise row.wrong(field, role, "a role such as system, user or assistant")
    content = next((item[key] for key in _CONTENT_KEYS if item.get(key) is not None), None)
    own = item if _SPEAKERS[name] == "assistant" else {}
    if content is None and name != "system" and not any(own.get(key) for key in _REASONING_KEYS):
        raise row.wrong(field, item, "a message with content")
    return Message(_SPEAKERS[name], _content(row, field, "" if content is None else content, own))


def _content(row: Row, field: str, content: Any, message: dict[str, Any]) -> str:
    """With the reasoning that is among its parts, or beside it in its message."""
    thoughts, texts = [], []
    for part in content if isinstance(content, list) else [content]:
        kind = str(part.get("type") or "text") if isinstance(part, dict) else "text"
        if kind in _REASONING_PARTS:
            thought = next((part[key] for key in (*_REASONING_KEYS, *_CONTENT_KEYS, "summary") if part.get(key)), "")
            thoughts.append(_content(row, field, thought, {}))
        elif kind.endswith("text") or not isinstance(content, list):
            texts.append(row.text(field, part))
        else:
            raise Unusable("conversations with parts that are not text")
    beside = next((message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str) and message[key]), "")
    return _after_reasoning("\n\n".join(thoughts) or row.text(field, beside), "".join(texts))


def _after_reasoning(reasoning: str, reply: str) -> str:
    is_there = not reasoning or reply.lstrip().startswith(OPEN) or reasoning.strip() in reply
    return reply if is_there else with_reasoning(reasoning, reply)


def _unnamed_turns(row: Row, field: str, item: Any) -> list[Any]:
    """Turns told apart by position: a bare text, or a question with its answer."""
    if isinstance(item, str):
        return [item]
    if isinstance(item, list) and len(item) == 2:
        return item
    for asked, answered in _EXCHANGE_KEYS:
        if isinstance(item, dict) and asked in item and answered in item:
            return [item[asked], item[answered]]
    raise row.wrong(field, item, "a message with a role and content")
