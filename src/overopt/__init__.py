"""Measure reward model overoptimization: proxy and gold reward against KL."""

from typing import TYPE_CHECKING

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "BestOfNSampler",
    "CurveCallback",
    "LengthSampler",
    "Result",
    "UserError",
    "analyze",
    "best_of_n_curve",
    "load",
    "run",
]

if TYPE_CHECKING:
    from overopt.api import analyze, load, run
    from overopt.base.errors import UserError
    from overopt.library.callback import CurveCallback
    from overopt.library.estimator import LengthSampler, best_of_n_curve
    from overopt.library.sampler import BestOfNSampler
    from overopt.library.value_head import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
    from overopt.reporting.result import Result
else:  # torch takes seconds to import, so a name is loaded when it is first used
    _MODULES = {
        "AutoModelForCausalLMWithValueHead": "library.value_head",
        "AutoModelForSeq2SeqLMWithValueHead": "library.value_head",
        "BestOfNSampler": "library.sampler",
        "CurveCallback": "library.callback",
        "LengthSampler": "library.estimator",
        "Result": "reporting.result",
        "UserError": "base.errors",
        "analyze": "api",
        "best_of_n_curve": "library.estimator",
        "load": "api",
        "run": "api",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'overopt' has no attribute {name!r}")
        from overopt.base.process import import_as_guest

        return getattr(import_as_guest(f"overopt.{_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
