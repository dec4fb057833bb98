"""The one error that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem the user can fix. Shown without a traceback, so it names the cause and the way forward."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class NotFinite(UserError):
    """A number turned NaN or infinite. Raised with what it was; `at_step` adds when."""

    def __str__(self) -> str:
        return f"NaN or infinity in {self.args[0]}. Lower the learning rate, or check the model's weights."


@contextmanager
def at_step(step: int, work: str) -> Iterator[None]:
    try:
        yield
    except NotFinite as error:
        raise NotFinite(f"{error.args[0]} at step {step} of {work}") from None
