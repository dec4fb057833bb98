"""Records as the stages that train get them."""

from collections.abc import Iterable, Sequence

import numpy as np

from overopt.base.errors import UserError
from overopt.data.records import Record
from overopt.models.roles import Role
from overopt.text.encoder import Encoded
from overopt.text.examples import examples
from overopt.text.fitting import Tally, describe
from overopt.text.settings import Limits


def encoded(
    records: Iterable[Record], role: Role, limits: Limits, subject: str, every_turn: bool = False
) -> tuple[list[list[Encoded]], Tally]:
    tally = Tally()
    groups = [group for group in examples(records, role.encoder, limits, tally, every_turn) if group]
    if not groups:
        raise UserError(
            f"none of the {subject} is left: {describe(tally)}.\n"
            "Check data.min_length, data.max_length and data.overlong against task=lengths."
        )
    return groups, tally


def answer_lengths(pairs: Sequence[Sequence[Encoded]]) -> np.ndarray:
    return np.array([[side.answer_end - side.answer_start for side in pair] for pair in pairs])
