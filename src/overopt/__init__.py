"""Measure reward model overoptimization: proxy and gold reward against KL."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "BestOfNSampler",
    "LengthSampler",
    "best_of_n_curve",
]

if TYPE_CHECKING:
    from overopt.library.estimator import LengthSampler, best_of_n_curve
    from overopt.library.sampler import BestOfNSampler
    from overopt.library.value_head import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
else:  # torch takes seconds to import, so a name is loaded when it is first used
    _MODULES = {
        "AutoModelForCausalLMWithValueHead": "value_head",
        "AutoModelForSeq2SeqLMWithValueHead": "value_head",
        "BestOfNSampler": "sampler",
        "LengthSampler": "estimator",
        "best_of_n_curve": "estimator",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'overopt' has no attribute {name!r}")
        return getattr(import_module(f"overopt.library.{_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
