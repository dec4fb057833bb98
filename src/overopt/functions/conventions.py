"""Which of a function's parameters gets what."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import NamedTuple

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Mismatch(Exception):
    """A function can't be called in a convention. The message completes the sentence "It must take …, but"."""


class Call(NamedTuple):
    """The inputs to pass, by their names in the convention."""

    positional: tuple[str, ...]
    named: Mapping[str, str]  # by parameter
    unfilled: tuple[str, ...] = ()  # parameters that want something else

    def passes(self, name: str) -> bool:
        return name in (*self.positional, *self.named.values())


@dataclass(frozen=True)
class Convention:
    leading: Mapping[str, Collection[str]]  # the inputs that can go by position, each with the names that ask for it
    needed: Collection[str]  # a function that takes none of these can't be doing its job
    extras: Collection[str] = ()  # for a parameter of exactly that name
    foreign: Collection[str] = ()  # words by which a name asks for something else
    columns: Collection[str] = ()  # what other trainers fill from the data, so that a default of None isn't meant
    passed_elsewhere: Collection[str] = ()  # what else other trainers put in **kwargs

    def goes_by_position(self, signature: Signature) -> bool:
        """Whether the first parameters can take the leading inputs in order: no name among them claims another."""
        parameters = list(signature.parameters.values())
        first = [each for each in parameters if each.kind in _POSITIONAL][: len(self.leading)]
        has_room = len(first) == len(self.leading) or any(each.kind is each.VAR_POSITIONAL for each in parameters)
        if not has_room or any(each.name == "completions" for each in parameters[len(first) :]):
            return False
        for parameter, name in zip(first, self.leading, strict=False):
            is_option = parameter.default is not parameter.empty and first[0].default is parameter.empty
            if self.claims_other(parameter.name, name):
                return False
            if is_option and name in self.needed and not self._mentions(parameter.name, name):
                return False  # as in (texts, verbose=False)
        return True

    def is_plain(self, signature: Signature, given: Collection[str]) -> bool:
        """Whether the leading inputs in order, and the user's arguments, are all that it needs."""
        rest = [each for each in signature.parameters.values() if each.kind not in _VARIADIC][len(self.leading) :]
        return self.goes_by_position(signature) and not any(
            self.is_wanted(each) for each in rest if each.name not in given
        )

    def is_followed_by(self, signature: Signature, given: Collection[str]) -> bool:
        """Whether it can be called in this convention, and not with a single record as well."""
        try:
            self.bind(signature, given)
        except Mismatch:
            return False
        first = next(iter(signature.parameters.values()))
        others = [each for each in list(signature.parameters.values())[1:] if each.name not in given]
        takes_record = first.kind in _POSITIONAL and all(each.default is not each.empty for each in others)
        return not takes_record or any(self._mentions(first.name, name) for name in self.leading)

    def claims_other(self, parameter: str, name: str) -> bool:
        if parameter in self.extras or set(words_of(parameter)) & set(self.foreign):
            return True
        return not self._mentions(parameter, name) and any(self._mentions(parameter, other) for other in self.leading)

    def bind(self, signature: Signature, given: Collection[str], open_ended: bool = False) -> Call:
        """`given` names the arguments that the user supplies. If `open_ended`, the caller fills what is left."""
        parameters = [each for each in signature.parameters.values() if each.kind not in _VARIADIC]
        first = [each.name for each in parameters if each.kind in _POSITIONAL][: len(self.leading)]
        free = [each for each in parameters if each.name not in given]
        filled = {each.name: each.name for each in free if each.name in self.extras}
        if self.goes_by_position(signature) and not set(first) & set(given):
            call, filled = Call(tuple(self.leading), filled), filled | dict(zip(first, self.leading, strict=False))
        else:
            filled |= self._by_name(free)
            call = self._ordered(signature, filled, given)
        lacking = [each.name for each in free if each.name not in filled and self.is_wanted(each)]
        if lacking and not (open_ended and all(map(call.passes, self.needed))):
            raise Mismatch(f"nothing is given for {_listed(lacking)}")
        if untaken := [name for name in self.needed if not call.passes(name)]:
            raise Mismatch(f"no parameter is named {_listed(untaken)}")
        try:
            signature.bind(*call.positional, **call.named, **dict.fromkeys([*given, *lacking]))
        except TypeError as error:
            raise Mismatch(str(error)) from None
        return call._replace(unfilled=tuple(lacking))

    def _by_name(self, parameters: list[Parameter]) -> dict[str, str]:
        filled: dict[str, str] = {}
        for name, spellings in self.leading.items():
            asking = [each.name for each in parameters if each.name.strip("_") in spellings and _is_open(each, name)]
            if len(asking) > 1:
                raise Mismatch(f"{_listed(asking)} could each mean the {name}")
            filled |= dict.fromkeys(asking, name)
        return filled

    def _ordered(self, signature: Signature, filled: dict[str, str], given: Collection[str]) -> Call:
        """By position as far as that goes, since a decorator may have other names than the function it wraps."""
        positional, named = [], dict(filled)
        for parameter in signature.parameters.values():
            if parameter.kind not in _POSITIONAL or parameter.name not in named:
                break
            positional.append(named.pop(parameter.name))
        if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            taken = {*filled.values(), *self.needed, *given, *signature.parameters}
            named |= {name: name for name in self.leading if name not in taken}
        return Call(tuple(positional), named)

    def is_wanted(self, parameter: Parameter) -> bool:
        return parameter.default is parameter.empty or (parameter.default is None and parameter.name in self.columns)

    def _mentions(self, parameter: str, name: str) -> bool:
        return bool(set(words_of(parameter)) & set(self.leading[name]))


def words_of(name: str) -> list[str]:
    """Of snake_case, camelCase or Header-Case, in lower case and without digits."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _is_open(parameter: Parameter, name: str) -> bool:
    """A default such as prompt="Rate this:" shows that the parameter means something else."""
    is_blank = parameter.default is None or (isinstance(parameter.default, list | tuple) and not parameter.default)
    return parameter.default is parameter.empty or parameter.name == name or (is_blank and parameter.name[-1] == "s")


def _listed(names: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def _with_plurals(words: str) -> frozenset[str]:
    return frozenset(word + ending for word in words.split() for ending in ("", "s"))


REWARD = Convention(
    leading={
        "prompts": _with_plurals("prompt question instruction input problem") | {"query", "queries"},
        "answers": _with_plurals("answer completion response output generation prediction pred solution candidate")
        | _with_plurals("continuation resp hyp")
        | {"ans", "reply", "replies", "generated", "hypothesis", "hypotheses"},
    },
    needed=["answers"],
    extras=["messages", "references"],
    foreign=_with_plurals("truth true gt reference ref gold label target expected correct id info"),
    columns=_with_plurals("ground_truth gt solution solution_str answer reference gold_answer expected_answer"),
    passed_elsewhere=_with_plurals("extra_info data_source completion_id test test_case correct_answer final_answer"),
)
PAIR_LOSS = Convention(
    leading={
        "chosen": _with_plurals("chosen winner preferred"),
        "rejected": _with_plurals("rejected loser dispreferred"),
        "beta": ["beta"],
    },
    needed=["chosen", "rejected"],
)
