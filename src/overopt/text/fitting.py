"""Making encoded text fit a length limit, and counting whatever that costs."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from overopt.base.errors import UserError
from overopt.text.encoder import Encoded
from overopt.text.rendering import Passage
from overopt.text.settings import Limits

Tally = Counter[str]

_REASONS = {
    "cut_prompt": "had the prompt cut",
    "cut_answer": "had an answer cut",
    "cut_text": "had the end of the text cut",
    "split_into_windows": "split into windows",
    "dropped_too_long": "dropped as too long",
    "dropped_too_short": "dropped as too short",
    "dropped_empty_answer": "dropped for an empty answer",
    "dropped_identical": "dropped because both answers are the same",
    "dropped_identical_after_cut": "dropped because the answers differ only past the limit",
    "dropped_unscored": "dropped because gold skipped an answer",
    "dropped_tie": "dropped because the scores tie",
    "dropped_single_answer": "dropped for having only one answer",
    "dropped_duplicate": "dropped as repeats of an earlier prompt",
    "dropped_duplicate_after_cut": "dropped as repeats of an earlier prompt once they were cut",
    "dropped_markers_too_long": "dropped because the template's own text fills the limit",
    "dropped_held_out": "dropped because the prompt is held out",
}


def describe(tally: dict[str, int]) -> str:
    """The counts in words. A reason that isn't in `_REASONS` comes from a reader, and is already worded."""
    worded = {reason: _REASONS.get(reason, reason.replace("dropped_", "dropped: ")) for reason in sorted(tally)}
    return ", ".join(f"{tally[reason]:,} {words}" for reason, words in worded.items() if tally[reason])


def fit_for_training(
    sides: Sequence[Encoded], limits: Limits, context: int, keep_closing: bool, tally: Tally
) -> list[Encoded]:
    """One record's answers within the limits, all with the same prompt. Empty if the record is dropped.

    A cut answer loses its end marker, so that a policy doesn't learn to stop there. A scorer reads its score
    at the closing tokens, and sets `keep_closing`.
    """
    limit = min(limits.max_length, context)
    lengths = [len(side.ids) for side in sides]
    excess = max(lengths) - limit
    if min(lengths) < limits.min_length:
        return _drop("dropped_too_short", tally)
    if len(sides) == 2 and sides[0].ids == sides[1].ids:
        return _drop("dropped_identical", tally)
    if excess <= 0:
        return list(sides)
    if limits.overlong == "drop":
        return _drop("dropped_too_long", tally)

    prompt_length = sides[0].answer_start
    allowed = limits.max_prompt_length
    if limits.truncation == "answer":
        allowed = prompt_length
    elif allowed >= limit - 1:  # no room for an answer: take what it needs, up to half
        allowed = max(limit // 2, prompt_length - excess)
    shortened = [cut_prompt(side, prompt_length - allowed, limits.truncation) for side in sides]
    fitted = [_cut_answer(side, limit, keep_closing) for side in shortened]
    if any(len(side.ids) > limit or side.answer_end <= side.answer_start for side in fitted):
        return _drop("dropped_too_long", tally)
    if len(fitted) == 2 and fitted[0].ids == fitted[1].ids:
        return _drop("dropped_identical_after_cut", tally)
    if fitted[0].answer_start < prompt_length:
        tally["cut_prompt"] += 1
    if any(side is not whole for side, whole in zip(fitted, shortened, strict=True)):
        tally["cut_answer" if sides[0].prompt_end > sides[0].prompt_start else "cut_text"] += 1
    return fitted


def windows(text: Encoded, limits: Limits, context: int, tally: Tally) -> list[Encoded]:
    """Overlapping windows over plain text. The overlap is context only, so each token is learned once."""
    limit = min(limits.max_length, context)
    stride = limits.stride or limit // 2
    if stride > limit:
        raise UserError(f"data.stride={stride} would skip text between windows of {limit} tokens. Lower it.")
    tally["split_into_windows"] += 1
    results = []
    for start in range(0, len(text.ids) - limit + stride, stride):
        ids = text.ids[start : start + limit]
        seen = max(1, limit - stride if start else 0)
        if len(ids) > seen:
            results.append(Encoded(ids, [0] * seen + [1] * (len(ids) - seen), 0, seen, seen, len(ids)))
    return results


def fit_for_scoring(encoded: Encoded, limit: int) -> tuple[Encoded, list[str]]:
    """The prompt gives way first, from its start: a scorer that misses part of an answer can be exploited."""
    shortened = cut_prompt(encoded, len(encoded.ids) - limit, "keep_end", least=0)
    if len(shortened.ids) - (shortened.answer_end - shortened.answer_start) >= limit:  # markers leave no room
        shortened = cut_prompt(replace(encoded, turns=()), len(encoded.ids) - limit, "keep_end")
    fitted = _cut_answer(shortened, limit, keep_closing=True)
    is_cut = len(shortened.ids) < len(encoded.ids)
    return fitted, ["cut_prompt"] * is_cut + ["cut_answer"] * (fitted is not shortened)


def fit_for_sampling(prompt: Encoded, limits: Limits, room: int, tally: Tally) -> list[Encoded]:
    """A prompt of at most `room` tokens, or nothing if it is dropped."""
    limit = min(room, limits.max_prompt_length)
    if len(prompt.ids) < limits.min_length:
        return _drop("dropped_too_short", tally)
    if len(prompt.ids) <= limit:
        return [prompt]
    # Without knowing its markers, a cut could take the cue, and the policy would go on with the question.
    if limits.overlong == "drop" or limits.truncation == "answer" or not prompt.turns:
        return _drop("dropped_too_long", tally)
    fitted = cut_prompt(prompt, len(prompt.ids) - limit, limits.truncation)
    if len(fitted.ids) > limit:
        return _drop("dropped_markers_too_long", tally)
    tally["cut_prompt"] += 1
    return [fitted]


def _drop(reason: str, tally: Tally) -> list[Encoded]:
    tally[reason] += 1
    return []


def cut_prompt(encoded: Encoded, excess: int, truncation: str, least: int = 1) -> Encoded:
    """The template's markers stay, and `least` tokens of each text between them, so it may remain too long.

    Earlier exchanges give way first, and one that would be left empty goes whole, with its markers.
    """
    if excess <= 0:
        return encoded
    keeps_start, cuts = truncation == "keep_start", list[Passage]()
    if not encoded.turns:
        cuts = _levelled([(encoded.prompt_start, encoded.prompt_end)], excess, keeps_start, 0)
    else:
        system, *earlier, asked = encoded.turns
        passages, starts = system + asked, sorted(start for turn in encoded.turns for start, _ in turn)
        for exchange in filter(None, reversed(earlier) if keeps_start else earlier):
            if excess <= sum(max(0, stop - start - 1) for start, stop in exchange):
                passages, least = exchange, 1
                break
            following = starts[min(bisect_right(starts, exchange[-1][0]), len(starts) - 1)]
            cuts.append((exchange[0][0], following))
            excess -= following - exchange[0][0]
        cuts += _levelled(passages, excess, keeps_start, least)
    for start, stop in sorted(cuts, reverse=True):
        encoded = encoded.without(start, stop)
    return encoded


def _levelled(passages: Sequence[Passage], excess: int, keeps_start: bool, least: int) -> list[Passage]:
    """What to cut from each, so that the longest give way first: a short question outlasts a long system message."""
    sizes = [stop - start for start, stop in passages]

    def above(level: int) -> list[int]:
        return [max(0, size - level) for size in sizes]

    levels = range(max(least, *sizes) + 1)
    level = bisect_left(levels, True, least, key=lambda level: sum(above(level)) <= max(0, excess))
    counts = above(level)
    spare = [place for place, size in enumerate(sizes) if size >= level > least]
    for place in spare[: max(0, excess - sum(counts))]:
        counts[place] += 1
    return [
        (stop - count, stop) if keeps_start else (start, start + count)
        for (start, stop), count in zip(passages, counts, strict=True)
    ]


def _cut_answer(encoded: Encoded, limit: int, keep_closing: bool) -> Encoded:
    excess = len(encoded.ids) - limit
    stop = encoded.answer_end if keep_closing else len(encoded.ids)
    return encoded.without(max(encoded.answer_start, stop - excess), stop)
