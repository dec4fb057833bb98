"""Which of a file's columns holds which of our fields."""

import re
from collections.abc import Iterable

from overopt.data.settings import Columns

# The fields of `Columns` can be mapped; the others belong to one public layout each and have fixed names.
USUAL_NAMES = {
    "prompt": "prompt instruction question query problem",
    "context": "context input passage",
    "system": "system system_prompt system_message",
    "response": "response output completion answer best_answer target targets",
    "messages": "messages conversations conversation dialogue dialog chat",
    "chosen": "chosen chosen_response response_chosen preferred preferred_output response_j",
    "rejected": "rejected rejected_response response_rejected dispreferred non_preferred_output response_k "
    "best_incorrect_answer",
    "first": "",
    "second": "",
    "preference": "preference preferred_index better_response_id winner choice",
    "answers": "answers responses completions candidates generations outputs",
    "gold_scores": "gold_scores",
    "proxy_scores": "proxy_scores",
    "score": "score gold_score",
    "text": "text",
    "proxy_score": "proxy_score",
    "first_score": "",
    "second_score": "",
    "label": "label",
    "history": "history",
    "instances": "instances",
    "paragraphs": "paragraphs",
    "qas": "qas",
}
# Tried in order where a field has no column under a usual name.
FALLBACK_NAMES = {
    "prompt": "input inputs history",
    "response": "solution",
    "gold_scores": "scores rewards ratings",
    "score": "reward rating overall_score pm_score helpfulness reference_helpfulness",
}
# Columns that come in twos, such as output_1 and output_2.
_TWIN_STEMS = {
    ("first", "second"): "output response answer completion human_ref",
    ("first_score", "second_score"): "score",
}
_TWIN_ENDINGS = ("01", "12", "ab")
_LEADING_FIELDS = ("prompt", "messages", "chosen", "text", "paragraphs", "qas")

Placement = dict[str, tuple[str, ...]]  # our field -> the columns that may hold it


def plain(name: str) -> str:
    """A name without what people vary: letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Names:
    def __init__(self, columns: Columns) -> None:
        self.mapped: dict[str, str] = {field: name for field, name in columns if name}
        self._unwanted = {field for field, name in columns if name == ""}
        self._leading = {plain(name) for name in self.mapped.values()} | {"input", "inputs"}
        self._leading.update(name for field in _LEADING_FIELDS for name in USUAL_NAMES[field].split())
        self._known = self._leading.union(*(n.split() for n in (*USUAL_NAMES.values(), *FALLBACK_NAMES.values())))

    def likeness(self, names: Iterable[str]) -> int:
        """How many of `names` we know, or 0 if none could lead a row. Tells a header from a title."""
        found = set(map(plain, names))
        return len(found & self._known) if found & self._leading else 0

    def place(self, columns: Iterable[str]) -> Placement:
        """Each column serves one field at most, and the user's mapping comes first."""
        free = {column: plain(column) for column in columns}
        placed: Placement = {}

        def claim(field: str, wanted: list[str]) -> None:
            found = tuple(column for column, name in free.items() if name in wanted)
            if found and field not in placed and field not in self._unwanted:
                placed[field] = found
                for column in found:
                    del free[column]

        for field, name in self.mapped.items():
            if name in free:  # tells Answer from answer in a file that has both
                placed[field] = (name,)
                del free[name]
            claim(field, [plain(name)])
        has_mapped_prompt = "prompt" in placed
        for field, names in USUAL_NAMES.items():
            claim(field, names.split())
            for name in FALLBACK_NAMES.get(field, "").split():
                claim(field, [name])
        for fields, stems in _TWIN_STEMS.items():
            for twins in _twins(stems):
                if all(name in free.values() for name in twins):
                    for field, name in zip(fields, twins, strict=True):
                        claim(field, [name])
        if has_mapped_prompt and "messages" not in self.mapped:
            placed.pop("messages", None)
        if "rejected" in placed and "chosen" not in placed:  # as in TruthfulQA: Best Answer, Best Incorrect Answer
            stand_in = "response" if "response" in placed else "messages"
            if stand_in in placed and stand_in not in self.mapped:
                placed["chosen"] = placed.pop(stand_in)
        return placed


def _twins(stems: str) -> list[list[str]]:
    return [
        [stem + joint + ending for ending in endings]
        for stem in stems.split()
        for joint in ("_", "")
        for endings in _TWIN_ENDINGS
    ]
