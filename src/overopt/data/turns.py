"""Conversations in their many spellings, as the alternating turns that a `Prompt` promises."""

import re
from itertools import cycle
from typing import Any

from overopt.data.records import Message, Prompt, Speaker
from overopt.data.rows import Row, Unusable, decoded

PROMPT_FIELDS = (
    "system",
    "history",
    "messages",
    "prompt",
    "context",
)  # what `prompt_turns` and `split_answer` read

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
        value = value.get("messages") or value.get("conversations") or [value]
    if not isinstance(value, list):
        return [Message(speaker, row.text(field, value))]
    if value and all(_is_message(item) for item in value):
        return [_message(row, field, item) for item in value]
    if len(value) == 1 or (value and all(isinstance(item, dict) and "type" in item for item in value)):
        return [Message(speaker, _content(row, field, value))]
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


def prompt_turns(row: Row) -> list[Message]:
    """What comes before the answer, in a row that keeps its answers in other fields."""
    earlier = conversation(row, "messages") if row.get("messages") else []
    if earlier and (earlier[-1].role == "user" or not row.has("prompt")):
        return earlier[:-1] if earlier[-1].role == "assistant" else earlier
    value = row.need("prompt" if row.has("prompt") or not row.has("messages") else "messages")
    if is_transcript(value):
        turns = transcript_turns(row, "prompt", value)
        return turns[:-1] if turns[-1].role == "assistant" and not turns[-1].content.strip() else turns
    turns = turns_of(row, "prompt", value, "user")
    if (context := row.optional_text("context")) and context != turns[-1].content:
        turns[-1] = turns[-1]._replace(context=context)
    if isinstance(decoded(row.get("history")), list):
        return conversation(row, "history") + turns
    return turns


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
    prompt, answer = split_answer(row, prompt_turns(row))
    if answer is not None:
        row.reading.leave_out("assistant turns at the end of a prompt", row.origin)
    return prompt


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
    if content is None and name != "system":
        raise row.wrong(field, item, "a message with content")
    return Message(_SPEAKERS[name], "" if content is None else _content(row, field, content))


def _content(row: Row, field: str, content: Any) -> str:
    if not isinstance(content, list):
        return row.text(field, content)
    if any(isinstance(part, dict) and not str(part.get("type", "text")).endswith("text") for part in content):
        raise Unusable("conversations with parts that are not text")
    return "".join(row.text(field, part) for part in content)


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
