"""The layouts that rank nothing: texts, prompts, and prompts or conversations with an answer to learn from."""

from collections.abc import Iterator

from overopt.data.choices import NO_KEY, key_field, right_letter
from overopt.data.nested import decoded
from overopt.data.records import Record
from overopt.data.rows import Row, Unusable
from overopt.data.table import Layout
from overopt.data.turns import (
    PREFILLED,
    PROMPT_FIELDS,
    answer_turns,
    continued,
    conversation,
    is_prefill,
    is_transcript,
    prompt_of,
    prompt_turns,
    reasoned,
    split_answer,
)


def _text(row: Row) -> list[Record]:
    text = row.text("text", row.need("text"))
    if not text.strip():
        raise Unusable("rows with an empty text")
    return [Record("text", (), (text,), origin=row.origin)]


TEXT = Layout("text", ("text",), lambda row: row.has("text"), lambda table: table.records(_text))


def _prompt(row: Row) -> list[Record]:
    reading = row.reading
    if is_transcript(row.get("prompt")) and not reading.needs_prompts and reading.settings.layout is None:
        prompt, answer = split_answer(row, prompt_turns(row))  # fine-tuning takes a whole transcript as it stands
        if answer is not None:
            return [Record("demonstration", prompt, (answer,), origin=row.origin)]
    return [Record("prompt", prompt_of(row), origin=row.origin)]


PROMPTS = Layout("prompts", PROMPT_FIELDS, lambda row: row.has("prompt"), lambda table: table.records(_prompt))


def _demonstration(row: Row) -> list[Record]:
    field = "response" if row.has("response") else key_field(row) or "response"
    is_choice = field == key_field(row)
    if is_choice and row.get(field) in NO_KEY:
        return [Record("prompt", prompt_of(row), origin=row.origin)]
    response = (is_choice and right_letter(row)) or row.need(field)
    if row.entry.only_text and row.column("response") == "answer":
        listed = decoded(response)
        if isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed):
            response = listed
    if response == []:
        raise Unusable("questions with an empty list of answers")
    references: tuple[str, ...] = ()
    if isinstance(response, list) and not isinstance(response[0], dict):
        references, response = row.references("response", response), response[0]
    turns = answer_turns(row, "response", response)
    asked = prompt_turns(row, [turns[-1].content])
    prompt, answer = split_answer(row, continued(asked, turns) if turns[0].role == "assistant" else turns)
    if answer is None:
        raise row.wrong("response", response, "an assistant's answer")
    return [Record("demonstration", prompt, (reasoned(row, answer),), origin=row.origin, references=references)]


DEMONSTRATIONS = Layout(
    "demonstrations",
    (*PROMPT_FIELDS, "reasoning", "response"),
    lambda row: row.has("prompt") and (row.has("response") or key_field(row) is not None),
    lambda table: table.records(_demonstration),
)


def _instance(row: Row) -> Iterator[Record]:
    *earlier, instruction = prompt_of(row)
    instances = row.objects("instances", row.need("instances"))
    if not instances:
        raise Unusable("instructions with no instances")
    for instance in instances:
        output = instance.get("output")
        if output is None:
            raise row.wrong("instances", instance, "an instance with an output")
        outputs = output if isinstance(output, list) and output else [output]
        answer, references = row.text("instances", outputs[0]), row.references("instances", outputs)
        context = "" if instance.get("input") is None else row.text("instances", instance["input"])
        prompt = (*earlier, instruction._replace(context=context))
        yield Record("demonstration", prompt, (answer,), origin=row.origin, references=references)


INSTANCES = Layout(
    "instances",
    ("system", "prompt", "instances"),
    lambda row: row.has("prompt") and row.has("instances"),
    lambda table: table.records(_instance),
)


def _conversation(row: Row) -> list[Record]:
    turns, response = conversation(row, "messages"), row.get("response")
    is_answered = response is not None and (response not in ("", []) or row.reading.as_answers)
    is_unfinished = bool(turns) and turns[-1].role == "assistant" and is_prefill(row)
    if is_answered and turns and (turns[-1].role == "user" or is_unfinished):
        added = answer_turns(row, "response", response)
        turns = turns if added == turns[-1:] else continued(turns, added)
    elif is_unfinished and not row.has("response"):
        raise Unusable(PREFILLED)
    prompt, answer = split_answer(row, turns)
    if answer is None:
        return [Record("prompt", prompt, origin=row.origin)]
    return [Record("demonstration", prompt, (reasoned(row, answer),), origin=row.origin)]


CONVERSATIONS = Layout(
    "conversations",
    ("system", "messages", "reasoning", "response"),
    lambda row: row.has("messages"),
    lambda table: table.records(_conversation),
)
