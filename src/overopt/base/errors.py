"""The one error that users are meant to see."""

import gc
import re
import traceback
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


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("out of memory|allocate memory", str(error), re.I))


@contextmanager
def explaining_shortages(stage: str) -> Iterator[None]:
    """Each library that runs out of memory or disk raises a type of its own, so this goes by the words."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(
                f"{stage}: out of memory. Lower trainer.micro_batch_tokens or trainer.sampling_batch_size, or set "
                "trainer.gradient_checkpointing=true, trainer.precision=bf16, trainer=zero3 or gold.when=after.\n"
                "dry_run=true estimates what each setting needs."
            ) from error
        if re.search("No space left|quota exceeded|File too large|file write failed|unexpected pos", str(error)):
            raise UserError(
                f"{stage}: the store's disk is full. Make room, for instance with task=store, and repeat the command."
            ) from error
        raise


def release_frames(error: BaseException | None) -> None:
    """For an error that is kept: its traceback would keep every local variable, and so the models, in memory."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()
