"""Messages in, text out: with the place of each answer, so that masks never come from guessing."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from os.path import commonprefix
from typing import NamedTuple, Protocol

from overopt.data.records import Message, Prompt
from overopt.text.settings import Template
from overopt.text.vocabulary import Vocabulary

Passage = tuple[int, int]  # start and stop

_FENCE = "\U000f0001"
_SHAPES_KEPT = 256


class Span(NamedTuple):
    """Character positions: an answer is `text[start:end]`, and its end marker runs on to `marker_end`."""

    start: int
    end: int
    marker_end: int


class Rendered(NamedTuple):
    text: str
    spans: list[Span]


class Renderer(Protocol):
    def whole(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        """Each conversation as it stands, with no cue for a further answer."""

    def answered(self, prompt: Prompt, answers: Sequence[str], every_turn: bool, sampled: bool) -> list[Rendered]:
        """The prompt with each answer. With `every_turn`, earlier answers get spans too. Answers that the policy
        has `sampled` itself are written as it wrote them.
        """

    def cue(self, prompt: Prompt) -> str:
        """The text that sampling continues."""

    def as_answer(self, continuation: str) -> str:
        """What the policy wrote after a cue, with its reasoning as a whole think block."""


class TextRenderer:
    """Templates made of format strings. Values are inserted in one pass, so braces in them stay text."""

    def __init__(self, template: Template, vocabulary: Vocabulary, for_scorer: bool) -> None:
        tokenizer = vocabulary.tokenizer
        self._template = template
        self._markers = {
            "bos": tokenizer.bos_token or "",
            "eos": vocabulary.eos,
            "user_role": template.user_role,
            "assistant_role": template.assistant_role,
        }
        end = template.scorer_end if for_scorer and template.scorer_end is not None else template.end
        self._end = self._fill(end)

    def whole(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        return [self._write(messages).text for messages in conversations]

    def answered(self, prompt: Prompt, answers: Sequence[str], every_turn: bool, sampled: bool) -> list[Rendered]:
        written = [self._write((*prompt, Message("assistant", answer))) for answer in answers]
        return [Rendered(text, spans if every_turn else spans[-1:]) for text, spans in written]

    def cue(self, prompt: Prompt) -> str:
        return self._write(prompt).text

    def as_answer(self, continuation: str) -> str:
        return continuation

    def _write(self, messages: Sequence[Message]) -> Rendered:
        template, text = self._template, ""
        spans: list[Span] = []
        for position, message in enumerate(messages, start=1):
            if message.role == "system":
                text += self._fill(template.system, system=message.content)
            elif message.role == "user":
                bare = template.followup if spans and template.followup else template.prompt
                form = template.prompt_with_input if message.context else bare
                text += self._fill(str(form), instruction=message.content, input=message.context)
                text += template.separator
            else:
                prefix = "" if message.content[:1].isspace() else template.answer_prefix
                answer = prefix + message.content
                marker = self._end if position == len(messages) else self._fill(template.turn_end)
                spans.append(Span(len(text), len(text) + len(answer), len(text) + len(answer + marker)))
                text += answer + marker
        return Rendered(text, spans)

    def _fill(self, form: str, **fields: str) -> str:
        return form.format(**self._markers, **fields)


class Markers:
    """Tells a template's own text, its markers, from the users' text in a rendered prompt.

    The markers are found once for each shape of conversation, by rendering it with a placeholder for each text.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._outline = lru_cache(_SHAPES_KEPT)(lambda shape: renderer.cue(shape).split(_FENCE))

    def passages(self, prompt: Prompt, written: str) -> list[list[Passage]]:
        """The characters of the system message, of each earlier exchange and of the last question, in `written`.

        Empty if the template's text depends on theirs in a way that hides them.
        """
        shape = (
            Message(role, f"{_FENCE}{place} 1{_FENCE}", context and f"{_FENCE}{place} 2{_FENCE}")
            for place, (role, _, context) in enumerate(prompt)
        )
        first, *rest = self._outline(tuple(shape))
        if not rest or not written.startswith(first.rstrip()):
            return []
        has_system = prompt[0].role == "system"
        turns: list[list[Passage]] = [[] for _ in range((len(prompt) - has_system) // 2 + 2)]
        start = len(commonprefix([first, written]))  # noqa: RUF071 (characters, not paths)
        fields = [tuple(map(int, name.split())) for name in rest[::2]]
        texts = [prompt[place][field].rstrip() for place, field in fields]
        last_start = written.rfind(texts[-1].lstrip()) % (len(written) + 1)  # the end, if it was reworded
        for count, ((place, _), text, marker) in enumerate(zip(fields, texts, rest[1::2], strict=True), start=1):
            if count == len(texts):
                stop = _find_marker(marker, written.rfind, start, len(written))
            else:  # the text may hold what looks like the marker
                past = start + len(text) * written.startswith(text, start)
                stop = _find_marker(marker, written.find, past, last_start)
            if stop < 0:
                return []
            turns[(place - has_system) // 2 + 1].append((start, stop))
            start = stop + len(commonprefix([marker, written[stop : stop + len(marker)]]))  # noqa: RUF071
        return turns if turns[-1] else []


def _find_marker(marker: str, find: Callable[[str, int, int], int], start: int, end: int) -> int:
    """Where the marker starts, or -1. Its first quarter is enough, since its end varies with an answer's reasoning."""
    beginnings = (marker[:size] for size in range(len(marker), len(marker) // 4 - 1, -1) if size or not marker)
    return next((found for text in beginnings if (found := find(text, start, end)) >= 0), -1)
