"""The one error that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem the user can fix. Shown without a traceback, so it names the cause and the way forward."""


class HubError(UserError):
    """Something could not be fetched from the Hugging Face hub."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class NotFinite(UserError):
    """A number turned NaN or infinite. Raised with what it was; `at_step` adds when."""

    def __init__(self, subject: str, advice: str = "Lower the learning rate, or check the model's weights.") -> None:
        super().__init__(subject, advice)

    def __str__(self) -> str:
        return "NaN or infinity in {}. {}".format(*self.args)


@contextmanager
def at_step(step: int, work: str) -> Iterator[None]:
    try:
        yield
    except NotFinite as error:
        raise NotFinite(f"{error.args[0]} at step {step} of {work}", error.args[1]) from None
