"""From what a function or a reward server returns to one outcome for each answer."""

import json
import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from overopt.base.errors import NotFinite, UserError
from overopt.base.files import Row
from overopt.data.limits import LARGEST_SCORE
from overopt.functions import secrets
from overopt.scorers.calls import NAN, NONE, Outcome

MOST_PARTS, LONGEST_TEXT = 100, 2000

_SCORE_KEYS = ("score", "rewards", "reward", "scores")


def unrolled(returned: Any, count: int) -> Any:
    """A list, if it is an ordered container. A generator does its work here, and may never end."""
    is_other = isinstance(returned, Mapping | Set | str | bytes | bytearray) or hasattr(returned, "keys")
    is_series = getattr(returned, "ndim", None) == 1
    is_ordered = isinstance(returned, Iterable) and (is_series or not is_other) and getattr(returned, "ndim", 1) > 0
    return list(islice(returned, count + 1)) if is_ordered else returned


@dataclass(frozen=True)
class Reader:
    scorer: str  # its key in the settings
    who: str  # begins an error
    private: Row  # the settings whose secrets must not be quoted

    def of_batch(self, returned: Any, count: int) -> list[Outcome]:
        """A list with an entry for each answer, or a dict of such lists."""
        if isinstance(returned, Mapping) and (key := _score_key(returned)):
            return self._of_columns(returned, key, count)
        if not isinstance(returned, list):
            raise self._wrong(count, f"{self._quoted(returned)}. Return a list, in the order of the answers")
        if len(returned) != count:
            raise self._wrong(count, f"{len(returned) if len(returned) < count else 'more'}: {self._quoted(returned)}")
        return [self.of_one(each, count) for each in returned]

    def of_one(self, returned: Any, count: int = 1) -> Outcome:
        """A number, None, or a dict with the score and its parts."""
        if not isinstance(returned, Mapping):
            return self._outcome(returned, {}, count)
        if (key := _score_key(returned)) is None:
            raise self._wrong(count, f"{self._quoted(returned)} for one. Put the number under the key `score`")
        return self._outcome(returned[key], {name: each for name, each in returned.items() if name != key}, count)

    def with_columns(self, outcomes: list[Outcome], columns: Mapping[Any, list[Any]]) -> list[Outcome]:
        """Each column that has an entry for every answer becomes a part of their scores. Others are ignored."""
        whole = {name: column for name, column in columns.items() if len(column) == len(outcomes)}
        return [
            self._with_parts(outcome, {name: column[index] for name, column in whole.items()})
            for index, outcome in enumerate(outcomes)
        ]

    def _with_parts(self, outcome: Outcome, parts: Mapping[Any, Any]) -> Outcome:
        if len(parts) > MOST_PARTS:
            raise UserError(f"{self.who} returned {len(parts):,} parts of one score. Keep them to {MOST_PARTS}.")
        own = {self._name(name): self._part(value) for name, value in parts.items()}
        return outcome._replace(parts=outcome.parts | {name: each for name, each in own.items() if each is not None})

    def _of_columns(self, returned: Mapping[Any, Any], key: str, count: int) -> list[Outcome]:
        """OpenRLHF's form. For a single answer, each may be a bare number."""
        logs = returned.get("extra_logs")
        others = {name: each for name, each in returned.items() if name not in (key, "extra_logs")}
        columns = {
            name: unrolled(each, count) for name, each in (others | dict(logs or {}) | {key: returned[key]}).items()
        }
        columns = {
            name: [each] if count == 1 and not isinstance(each, list) else each for name, each in columns.items()
        }
        outcomes = self.of_batch(columns.pop(key), count)
        return self.with_columns(outcomes, {name: each for name, each in columns.items() if isinstance(each, list)})

    def _outcome(self, score: Any, parts: Mapping[Any, Any], count: int) -> Outcome:
        if score is None:
            return self._with_parts(Outcome(None, problem=NONE), parts)
        if (number := _number(score)) is None:
            raise self._wrong(count, f"{self._quoted(score)} for one. Give every answer a plain number")
        if math.isinf(number):
            raise NotFinite(f"the {self.scorer} scores", f"{self.who} must return finite numbers.")
        if abs(number) > LARGEST_SCORE:
            raise self._wrong(count, f"{self._quoted(score)} for one. Keep scores within ±{LARGEST_SCORE:g}")
        return self._with_parts(Outcome(None, problem=NAN) if math.isnan(number) else Outcome(number), parts)

    def _name(self, key: Any) -> str:
        return "missing_" if key == "missing" else secrets.scrubbed(str(key), self.private)

    def _part(self, value: Any) -> float | str | None:
        """A number goes on the curve. Anything else is kept as text."""
        if value is not None and not isinstance(value, str) and (number := _number(value)) is not None:
            return number if abs(number) <= LARGEST_SCORE else None
        text = value if isinstance(value, str | None) else json.dumps(value, default=str, skipkeys=True)
        return text and secrets.scrubbed(text, self.private)[:LONGEST_TEXT]

    def _wrong(self, count: int, problem: str) -> UserError:
        return UserError(f"{self.who} must return one number for each of its {count} answers, but returned {problem}.")

    def _quoted(self, value: Any) -> str:
        try:
            text = secrets.scrubbed(repr(value), self.private)
        except ValueError:  # Python refuses to write an integer of thousands of digits
            return "a huge number"
        return text if len(text) <= 60 else f"{text[:60]}…"


def _score_key(returned: Mapping[Any, Any]) -> str | None:
    return next((key for key in _SCORE_KEYS if key in returned), None)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, np.complexfloating) else float(value)
    except OverflowError:
        return 2 * LARGEST_SCORE
    except (TypeError, ValueError, RuntimeError):
        return None
