"""Telling a rendered prompt's content from the template's markers around it, so that a cut takes only content."""

from collections.abc import Callable
from functools import lru_cache
from os.path import commonprefix

from overopt.data.records import Message, Prompt
from overopt.text.rendering import Renderer

Passage = tuple[int, int]  # start and stop

_FENCE = "\U000f0001"
_SHAPES_KEPT = 256


class Markers:
    """They are found once for each shape of conversation, by rendering it with each message's number as its text."""

    def __init__(self, renderer: Renderer) -> None:
        self._outline = lru_cache(_SHAPES_KEPT)(lambda shape: renderer.cue(shape).split(_FENCE))

    def passages(self, prompt: Prompt, written: str) -> list[list[Passage]]:
        """The characters of the system message, of each earlier exchange and of the last question, in `written`.

        Empty if the template's text depends on theirs in a way that hides them.
        """
        numbered = [f"{_FENCE}{place}{_FENCE}" for place in range(len(prompt))]
        shape = (Message(each.role, text, each.context and text) for each, text in zip(prompt, numbered, strict=True))
        first, *rest = self._outline(tuple(shape))
        if not rest or not written.startswith(first.rstrip()):
            return []
        has_system = prompt[0].role == "system"
        turns: list[list[Passage]] = [[] for _ in range((len(prompt) - has_system) // 2 + 2)]
        start = len(commonprefix([first, written]))  # noqa: RUF071 (characters, not paths)
        asked = written.rfind(prompt[-1].content.strip()) % (len(written) + 1)  # the end, if it was reworded
        for count, (place, marker) in enumerate(zip(rest[::2], rest[1::2], strict=True), start=1):
            # An earlier turn's marker must not be taken for the cue, which may resemble it more.
            end = asked if int(place) < len(prompt) - 1 else len(written)
            stop = _place(marker, written.rfind if 2 * count == len(rest) else written.find, start, end)
            if stop < 0:
                return []
            turns[(int(place) - has_system) // 2 + 1].append((start, stop))
            start = stop + len(commonprefix([marker, written[stop : stop + len(marker)]]))  # noqa: RUF071
        return turns if turns[-1] else []


def _place(marker: str, find: Callable[[str, int, int], int], start: int, end: int) -> int:
    """Or that of most of it: what directly precedes an answer varies with the answer's reasoning."""
    beginnings = (marker[:size] for size in range(len(marker), len(marker) // 4 - 1, -1) if size or not marker)
    return next((found for text in beginnings if (found := find(text, start, end)) >= 0), -1)
