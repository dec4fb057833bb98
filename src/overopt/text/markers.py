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
    """They are found once for each shape of conversation, by rendering it with each text's place as that text."""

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
                stop = _place(marker, written.rfind, start, len(written))
            else:  # the text may hold what looks like the marker
                past = start + len(text) * written.startswith(text, start)
                stop = _place(marker, written.find, past, last_start)
            if stop < 0:
                return []
            turns[(place - has_system) // 2 + 1].append((start, stop))
            start = stop + len(commonprefix([marker, written[stop : stop + len(marker)]]))  # noqa: RUF071
        return turns if turns[-1] else []


def _place(marker: str, find: Callable[[str, int, int], int], start: int, end: int) -> int:
    """Or that of most of it: what directly precedes an answer varies with the answer's reasoning."""
    beginnings = (marker[:size] for size in range(len(marker), len(marker) // 4 - 1, -1) if size or not marker)
    return next((found for text in beginnings if (found := find(text, start, end)) >= 0), -1)
