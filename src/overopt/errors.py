"""The one error that users are meant to see."""


class UserError(Exception):
    """A problem the user can fix. Shown without a traceback, so it names the cause and the way forward."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
