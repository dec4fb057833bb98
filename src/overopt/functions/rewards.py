"""How a reward function is called: in overopt's own convention, or in that of TRL, verl or OpenRLHF."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Literal, Protocol

from overopt.functions.conventions import REWARD, Mismatch
from overopt.functions.source import Source

ConventionName = Literal["overopt", "trl", "trl-chat", "verl", "openrlhf"]

COLUMN = "column:"  # before a column's name, this makes it the name of an input
OPENRLHF = ("queries", "templated_prompts", "label")
OF_THE_TRAINER = ("trainer_state", "log_extra", "log_metric")  # TRL passes one of each for a whole call

_VERL = {
    "solution_str": "answers",
    "ground_truth": "ground_truth",
    "extra_info": "extra_info",
    "data_source": "data_source",
}
_RIGHT_ANSWER = {*REWARD.columns, "correct_answer", "final_answer", "target", "label"}


class Columns(Protocol):
    """What is known of the data. Each property reads the data, so it is used only where the binding depends on it."""

    @property
    def columns(self) -> Collection[str]: ...
    @property
    def is_chat(self) -> bool: ...


@dataclass(frozen=True)
class Binding:
    """Which input goes where. `scorers/background.py` knows each input by its name."""

    convention: Literal["overopt", "trl", "verl", "verl-batch", "openrlhf"]
    positional: tuple[str, ...] = ()
    named: Mapping[str, str] = field(default_factory=dict)  # by parameter
    optional: frozenset[str] = frozenset()  # inputs that it is handed without asking, or never looks at

    @property
    def inputs(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.positional, *self.named.values()]) if name not in OF_THE_TRAINER]


@dataclass(frozen=True)
class Binder:
    signature: Signature
    source: Source
    given: Collection[str]  # the arguments that the user supplies
    data: Columns

    def bind(self, chosen: ConventionName | None) -> Binding:
        convention = chosen or self._detected()
        if convention == "verl":
            binding = self._verl()
        elif convention == "openrlhf":
            reads_labels = len(self._names) < len(OPENRLHF) or self.source.uses(self._names[2])
            binding = Binding("openrlhf", OPENRLHF, optional=frozenset() if reads_labels else frozenset(["label"]))
        else:
            binding = self._own() if convention == "overopt" else self._trl(chosen)
        try:
            self.signature.bind(*binding.positional, **binding.named, **dict.fromkeys(self.given))
        except TypeError as error:
            raise Mismatch(str(error)) from None
        return binding

    def _detected(self) -> ConventionName:
        names = set(self._names)
        if names & {"solution_str", "solution_strs"} and not REWARD.is_plain(self.signature, self.given):
            return "verl"
        if self._names[:2] == ["queries", "prompts"]:
            return "openrlhf"
        if not names & {"completions", "completion_ids"}:
            return "overopt"
        if not self._may_be_of_texts:
            return "trl"
        # (prompts, completions, **kwargs) may be TRL's, or a function of texts that takes its arguments in kwargs.
        if self._rest is None or not names.issuperset(self.given):
            return "trl" if self._lookups & {*self.data.columns, *_RIGHT_ANSWER} else "overopt"
        if not names.isdisjoint(REWARD.extras) and not self.source.needs_messages:
            return "overopt"
        unset = {each.name for each in self._free if each.default is None}
        is_of_trl = self.source.uses(self._rest) or self.source.needs_messages
        return "trl" if is_of_trl or unset & {"completion_ids", *OF_THE_TRAINER, *self.data.columns} else "overopt"

    def _own(self) -> Binding:
        call = REWARD.bind(self.signature, self.given, open_ended=True)
        asked = [*call.unfilled, *sorted(self._lookups & {*REWARD.columns, *REWARD.passed_elsewhere, *REWARD.extras})]
        return Binding("overopt", call.positional, {**call.named, **{name: self._column(name) for name in asked}})

    def _trl(self, chosen: ConventionName | None) -> Binding:
        texts = ("chat_prompts", "chat_answers") if self._wants_messages(chosen) else ("prompts", "answers")
        offered = dict(zip(("prompts", "completions"), texts, strict=True)) | {name: name for name in OF_THE_TRAINER}
        if "completion_ids" in self._names or self.source.file_quotes("completion_ids"):
            offered["completion_ids"] = "answer_ids"
        columns = {name: COLUMN + name for name in self.data.columns if name not in ("prompt", "completion", *offered)}
        asked = {each.name for each in self._free if REWARD.is_wanted(each) or each.name in (*offered, *columns)}
        asked |= self._lookups & {*offered, *columns, *_RIGHT_ANSWER, *REWARD.extras, *REWARD.passed_elsewhere}
        named = {name: offered.get(name) or self._column(name) for name in sorted(asked)}
        unasked = {name: value for name, value in (columns | offered).items() if self._rest and name not in named}
        if self._rest and not self.source.uses(self._rest):  # or a change to any column would repeat its calls
            unasked = {}
        handed = {name: value for name, value in (unasked | named).items() if name not in self.given}
        return Binding("trl", (), handed, frozenset(unasked.values()))

    def _wants_messages(self, chosen: ConventionName | None) -> bool:
        if chosen == "trl-chat" or (self.source.needs_messages and "messages" not in self._names):
            return True
        return self.data.is_chat and (bool(chosen) or not self._may_be_of_texts)

    def _verl(self) -> Binding:
        ending = "s" if "solution_strs" in self._names else ""
        offered = {name + ending: value for name, value in _VERL.items() if name + ending not in self.given}
        named = {name: value for name, value in offered.items() if self._rest or name in self._names}
        unread = {value for name, value in named.items() if not self.source.uses(name) and name not in self._lookups}
        return Binding("verl-batch" if ending else "verl", (), named, frozenset(unread))

    def _column(self, name: str) -> str:
        if name in self.data.columns:
            return COLUMN + name
        if name in REWARD.extras:
            return name
        if name in ("completion_ids", "answer_ids"):
            return "answer_ids"
        if name in _RIGHT_ANSWER:
            return "ground_truth"
        raise Mismatch(f"nothing is given for `{name}`")

    @property
    def _may_be_of_texts(self) -> bool:
        """Whether it is valid in overopt's own convention too."""
        return REWARD.is_plain(self.signature, [*self.given, *REWARD.extras])

    @property
    def _names(self) -> list[str]:
        return list(self.signature.parameters)

    @property
    def _free(self) -> list[Parameter]:
        named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        return [
            each for each in self.signature.parameters.values() if each.kind in named and each.name not in self.given
        ]

    @property
    def _rest(self) -> str | None:
        """The name of its **kwargs."""
        return next((each.name for each in self.signature.parameters.values() if each.kind is each.VAR_KEYWORD), None)

    @property
    def _lookups(self) -> set[str]:
        return set(self.source.keys_looked_up(self._rest)).difference(self.given) if self._rest else set()
