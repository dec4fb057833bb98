"""The functions that `method.loss` and `method.advantages` name. They are checked without loading torch."""

from collections.abc import Callable
from typing import Any

from overopt.algorithms.settings import Direct, Online
from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.functions import Function, is_async
from overopt.functions.conventions import PAIR_LOSS


def own_functions(method: Online | Direct) -> dict[str, Function]:
    """By their settings' names. One that can't be called, or an argument that none of them takes, is refused."""
    targets = {"loss": method.loss} | ({"advantages": method.advantages} if isinstance(method, Online) else {})
    functions = {name: Function(f"method.{name}", target) for name, target in targets.items() if target}
    for function in functions.values():
        of_record(function, method)  # only for its checks
    taken = {name for function in functions.values() for name in _arguments_for(function, method)}
    if idle := sorted(method.arguments.keys() - taken):
        raise UserError(
            f"method.arguments.{idle[0]}: no function in method.loss or method.advantages has such a parameter. "
            "Remove it, or add it to the function."
        )
    return functions


def of_record(function: Function, method: Online | Direct) -> Callable[[Any], Any]:
    """The function, as one of a single record. A direct loss may also take (chosen, rejected, beta)."""
    arguments, loaded = _arguments_for(function, method), function.load()
    if is_async(loaded):
        raise UserError(f"{function.setting}: {function.target} is async. Make it a plain function.")
    is_of_log_ratios = isinstance(method, Direct) and PAIR_LOSS.is_followed_by(function.signature(), arguments)
    by_name = function.caller(arguments) if is_of_log_ratios else None
    if by_name is None:
        _check_signature(function, arguments, method)

    def called(record: Any) -> Any:
        with function.blamed():
            if by_name is None:
                return loaded(record, **arguments)
            return by_name(chosen=record.chosen_log_ratios, rejected=record.rejected_log_ratios, beta=record.beta)

    return called


def _check_signature(function: Function, arguments: Row, method: Online | Direct) -> None:
    try:
        function.signature().bind(None, **arguments)
    except TypeError as error:
        if isinstance(method, Direct) and any("chosen" in name for name in function.signature().parameters):
            function.caller(arguments)  # which knows better what is wrong with a loss of log-ratios
        record = "(batch)" if function.setting == "method.loss" else "(rollout)"
        wanted = "(pairs) or (chosen, rejected, beta)" if isinstance(method, Direct) else record
        raise UserError(
            f"{function.setting}: {function.target} must take {wanted} with method={method.name}, but: {error}.\n"
            "Give any other parameter a default, or a value with +method.arguments.NAME=VALUE."
        ) from None


def _arguments_for(function: Function, method: Online | Direct) -> Row:
    parameters = function.signature().parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in method.arguments.items() if takes_any or name in parameters}
