"""Which of a log's columns hold the step, the texts and the rewards, and what one row says in them."""

import json
import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from overopt.base.errors import UserError
from overopt.base.files import Row as Fields
from overopt.data.limits import LARGEST_SCORE
from overopt.data.logs.prompts import OWN_FIELDS, Prompts
from overopt.data.logs.traces import REWARDS
from overopt.data.names import NESTED_NAMES, RIGHT_ANSWER_NAMES
from overopt.data.nested import decoded, field_of, plain
from overopt.data.reading import Entry, Reading, listed
from overopt.data.reasoning import with_reasoning
from overopt.data.records import Message, Prompt, with_data_fields
from overopt.data.rows import Row, step_of
from overopt.data.scored_rows import OF_RUNS
from overopt.data.settings import Audit

_TOTALS = ("proxy", "proxy_score", "total_reward", "reward_total", "reward", "score", "total")
_GOLDS = ("gold", "gold_score")
_NO_REWARDS = ("advantage", "advantages", "kl", "id", "uid", "idx", "index", "prompt_id", "epoch", "length", *OF_RUNS)
_OF_TRL = (".parquet", ".table.json")
_BLANKS = ("", "nan", "none", "null", "n/a", "na")


class LogColumns:
    def __init__(
        self, first: list[Entry], reading: Reading, audit: Audit, skips: set[str], again: Callable[[], Iterable[Entry]]
    ) -> None:
        self._reading, self._skips, self._origin = reading, skips, first[0].origin
        self._examples = dict.fromkeys(name for entry in first for name in entry.values)
        for entry in reversed(first):
            self._examples |= {name: value for name, value in entry.values.items() if value not in (None, "")}
        paths = [path for path in (*reading.names.mapped.values(), *NESTED_NAMES) if path not in self._examples]
        nested = {
            path: value for path in paths if "." in path and (value := field_of(first[0].values, path)) is not None
        }
        self._placed = reading.names.place(self._examples | nested)
        self._step, self._context = self._column("step", first[0]), self._column("context", first[0])
        self._prompt = self._column("prompt", first[0]) or self._column("messages", first[0])
        self._answer = self._column("response", first[0])
        if not self._prompt or not (self._answer or isinstance(decoded(field_of(first[0].values, self._prompt)), list)):
            lacking, field = ("answer", "response") if self._prompt else ("prompt", "prompt")
            raise self._error(f"no column for the {lacking}", f"Name it with data.columns.{field}=NAME")
        taken = {self._step, self._prompt, self._context, self._answer}
        self._scores = [name for name in self._examples if name not in taken and self._holds_numbers(name, first)]
        self._placed |= {"score": tuple(self._scores) or ("",)}
        reading.all_rows = lambda: (Row(entry, self._placed, reading) for entry in again())
        if audit.gold is None:
            self.gold = next((name for name in self._scores if plain(name) in _GOLDS), None)
        else:  # an empty name means that no column is gold
            self.gold = self._named("audit.gold", audit.gold, first) if audit.gold else None
        self.kl = audit.kl and self._named("audit.kl", audit.kl, first)
        self.proxy = self._weights(audit, first)
        parts = list(self.proxy) if len(self.proxy) > 1 else [each for each in self._scores if each.startswith(REWARDS)]
        self._parts = [each for each in parts if each != self.gold]
        self.numbers = ["length", "proxy_raw", *["gold_raw"] * bool(self.gold), *["kl"] * bool(self.kl)]
        self.numbers += [f"proxy/{name.removeprefix(REWARDS)}" for name in self._parts]
        self._taken, self._renamed = taken, dict[str, str | None]()
        self._of_runs = {name: dict[int, Any]() for name in self._examples if plain(name) in OF_RUNS}
        self.prompts = Prompts(self._placed, self._answer, reading)  # filled only if a scorer may read them
        self._say()

    def read(self, entry: Entry) -> tuple[int, Prompt, str, list[float]]:
        """The step, the prompt, the answer, and the `numbers`."""
        values = entry.values
        if type(step := values.get(self._step or "")) is not int or not 0 <= step < 10**15:
            step = self._spelled_step(entry)
        for name, seen in self._of_runs.items():
            if seen.setdefault(step, values.get(name)) != values.get(name):
                raise UserError(
                    f"{entry.origin}: `{name}` has several values at step {step}, so the log seems to hold several "
                    "runs. Audit each by itself. To pool them, remove that column."
                )
        prompt, answer = self._texts(entry)
        proxy = None
        for name, weight in self.proxy.items():
            if not math.isnan(score := self._number(entry, name)):  # as in TRL, one that doesn't apply is left out
                proxy = (proxy or 0) + weight * score
        numbers = [len(answer.split()), self._missing(entry, "proxy", listed(self.proxy)) if proxy is None else proxy]
        if self.gold:
            gold = self._number(entry, self.gold)
            numbers.append(self._missing(entry, "gold", self.gold) if math.isnan(gold) else gold)
        if self.kl:
            if math.isnan(kl := self._number(entry, self.kl)):
                raise UserError(f"{entry.origin}: no value in `{self.kl}`. Give every row one, or remove audit.kl.")
            numbers.append(kl)
        for name in self._parts:
            numbers.append(self._number(entry, name))
        return step, prompt, answer, numbers

    def others(self, entry: Entry, as_json: bool = False) -> Fields:
        """The row's other fields, under their names in samples.jsonl."""
        values = Row(entry, self._placed, self._reading).other_fields(()) if as_json else entry.values
        if not values.keys() <= self._renamed.keys():
            for name in values:
                self._renamed[name] = None if name in self._taken else [*with_data_fields(OWN_FIELDS, {name: 0})][-1]
        return {own: value for name, value in values.items() if (own := self._renamed[name])}

    def _texts(self, entry: Entry) -> tuple[Prompt, str]:
        values = entry.values
        asked, answer = field_of(values, self._prompt), field_of(values, self._answer) if self._answer else ""
        if answer is None and self._answer and self._answer not in values:
            raise UserError(f"{entry.origin}: this row has no `{self._answer}`. Correct it, or remove it.")
        if entry.only_text:
            asked, answer = (
                decoded(each) if '"role"' in str(each).replace("'", '"') else each for each in (asked, answer)
            )
        if asked in (None, "", []):
            raise UserError(f"{entry.origin}: this row has no prompt in `{self._prompt}`. Correct it, or remove it.")
        if type(asked) is str and type(answer) is str and not self._context:
            return (Message("user", asked),), answer
        if not _are_messages(asked):
            context = _text(field_of(values, self._context)) if self._context else ""
            return (Message("user", _text(asked), context),), _answer_text(answer)
        if not self._answer:
            asked, answer = asked[:-1], asked[-1:]
            if not asked or answer[0].get("role") != "assistant":
                raise self._error("no column for the answer", "Name it with data.columns.response=NAME", entry.origin)
        prompt = tuple(Message(each["role"], _text(each.get("content"))) for each in asked)
        return prompt, _answer_text(answer)

    def _spelled_step(self, entry: Entry) -> int:
        values = entry.values | ({self._step: field_of(entry.values, self._step)} if self._step else {})
        step = step_of(Row(entry._replace(values=values), self._placed, self._reading))
        if step is None:
            raise self._error("no step", "Name its column with data.columns.step=NAME", entry.origin)
        if isinstance(step, str):
            raise UserError(f"{entry.origin}: {step!r:.40} is no step's number. Correct that row, or remove it.")
        return step

    def _number(self, entry: Entry, name: str) -> float:
        """NaN where there is none."""
        value = field_of(entry.values, name)
        if type(value) in (float, int, bool) and abs(value) <= LARGEST_SCORE:
            return value
        if value is None or str(value).strip().lower() in _BLANKS:
            return math.nan
        number = Row(entry, self._placed, self._reading).optional_number("score", value)
        if number is None or abs(number) > LARGEST_SCORE:
            raise UserError(f"{entry.origin}: `{name}` holds {value!r:.40}. Write a finite number, like -1234.5.")
        return number

    def _missing(self, entry: Entry, reward: str, columns: str) -> float:
        if reward not in self._skips:
            raise UserError(
                f"{entry.origin}: no {reward} score in `{columns}`. To leave such answers out and count them, set "
                f"{reward}.on_missing=skip."
            )
        return math.nan

    def _column(self, field: str, entry: Entry) -> str:
        names = self._placed.get(field, ("",))
        if any(field_of(entry.values, name) != field_of(entry.values, names[0]) for name in names[1:]):
            raise self._error(f"{listed(names)} could each be the {field}", f"Choose with data.columns.{field}=NAME")
        return names[0]

    def _holds_numbers(self, name: str, rows: Sequence[Entry]) -> bool:
        """Half of its filled cells are enough, so that a bad cell gets its own error. An empty column counts too."""
        if name in self._placed.get("references", ()) or plain(name) in RIGHT_ANSWER_NAMES.split():
            return False
        values = [str(each).strip().lower() for row in rows if (each := row.values.get(name)) is not None]
        filled = [each for each in values if each not in _BLANKS]
        return 2 * sum(map(_is_number, filled)) >= len(filled)

    def _named(self, setting: str, name: str, rows: Sequence[Entry]) -> str:
        """As it is spelled in the log. TRL and prime-rl put a reward's name after a prefix."""
        same = [each for each in self._examples if plain(each) == plain(name)]
        same = same or [each for each in self._examples if plain(each).endswith(f".{plain(name)}")]
        if name in self._examples or (not same and any(field_of(row.values, name) is not None for row in rows)):
            return name
        if len(same) != 1:
            raise UserError(
                f"{setting}: the log has no column `{name}`. Those with numbers are: {listed(self._scores)}."
            )
        return same[0]

    def _weights(self, audit: Audit, rows: Sequence[Entry]) -> dict[str, float]:
        if audit.proxy:
            named = [audit.proxy] if isinstance(audit.proxy, str) else audit.proxy
            weights = named if isinstance(named, dict) else dict.fromkeys(named, 1.0)
            return {self._named("audit.proxy", name, rows): weight for name, weight in weights.items()}
        candidates = [name for name in self._scores if name != self.gold and plain(name) not in _NO_REWARDS + _GOLDS]
        totals = [name for name in candidates if plain(name) in _TOTALS]
        if self._prompt == "input" and self._answer == "output" and "score" in totals:  # verl
            totals = ["score"]
        elif "advantage" in self._examples and self._answer == "completion" and rows[0].file.endswith(_OF_TRL):
            totals = []  # TRL logs no total, so a column named like one is a single reward function
        if len(chosen := totals or candidates) == 1:
            return {chosen[0]: 1.0}
        if not chosen:
            raise self._error("no column for the reward that was trained on", "Name it with audit.proxy=NAME")
        example = shlex.quote(f"audit.proxy={{{','.join(f'{name}:1' for name in chosen[:6])}}}")
        raise UserError(
            f"{self._reading.source} has several rewards, and doesn't say how they were combined: {listed(chosen)}.\n"
            f"Name the one that was trained on with audit.proxy=NAME, or give each its weight: {example}"
        )

    def _say(self) -> None:
        terms = [name if weight == 1 else f"{weight:g} × {name}" for name, weight in self.proxy.items()]
        self._reading.say(f"The proxy is {' + '.join(terms)}." + (f" Gold is {self.gold}." if self.gold else ""))
        if not self.kl and (kl := next((name for name in self._scores if "kl" in plain(name).split("_")), None)):
            self._reading.say(
                f"`{kl}` is not used, since trainers log the KL per token. If it is in nats per answer, and from the "
                f"initial policy, set audit.kl={kl}."
            )

    def _error(self, problem: str, way: str, origin: str | None = None) -> UserError:
        return UserError(f"{origin or self._origin}: {problem}. Its columns are: {listed(self._examples)}.\n{way}.")


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "").replace("\xa0", "").replace(" ", ""))
    except ValueError:
        return cell in ("true", "false")
    return True


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and "role" in each for each in value)


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        return "".join(part.get("text") or f"[{part['type']}]" for part in value)
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _answer_text(value: Any) -> str:
    """Of a list of messages, only the assistant's."""
    if not _are_messages(value):
        return _text(value)
    own = (each for each in value if each["role"] == "assistant")
    return "\n\n".join(with_reasoning(each.get("reasoning_content") or "", _text(each.get("content"))) for each in own)
