"""Length limits: by hand on one token per word, and as properties on real tokenizers of each family."""

import functools

import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

from overopt.data.records import Record, question
from overopt.text.examples import Prompter, examples
from overopt.text.fitting import Tally, fit_for_scoring


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """The word "7" is token 7."""
    tokenizer = support.word_tokenizer([str(number) for number in range(2, 100)])
    return support.save_model(tmp_path_factory.mktemp("words"), tokenizer, max_position_embeddings=2048)


def spaced(numbers):
    return "".join(f" {number}" for number in numbers)


def fitted(words, prompt, answers, *overrides, kind="pair"):
    found, tally = support.inputs(f"model.path={words}", "template=plain", *overrides), Tally()
    record = Record(kind, question(spaced(prompt)) if prompt else (), tuple(map(spaced, answers)))
    return next(examples([record], found.policy.encoder, found.limits, tally)), tally


def test_the_short_answer_stays_whole(words):
    (short, long), tally = fitted(words, range(2, 6), [[6, 7], range(10, 40)], "data.max_length=16")
    assert (short.ids, short.loss_mask) == ([2, 3, 4, 5, 6, 7, 0], [0, 0, 0, 0, 1, 1, 1])
    assert long.ids == [2, 3, 4, 5, *range(10, 22)]
    assert tally == {"cut_answer": 1}


@pytest.mark.parametrize(
    ("truncation", "chosen"),
    [
        ("keep_end", [9, 10, 11, 20, 21, 22, 0]),
        ("keep_start", [2, 3, 4, 20, 21, 22, 0]),
        ("answer", [*range(2, 12), 20, 21]),
    ],
)
def test_which_part_gives_way(words, truncation, chosen):
    limits = ["data.max_length=12", "data.max_prompt_length=3", f"data.truncation={truncation}"]
    sides, _ = fitted(words, range(2, 12), [[20, 21, 22], [30]], *limits)
    assert sides[0].ids == chosen


@pytest.mark.parametrize(
    ("answers", "override", "reason"),
    [
        ([[*range(10, 30), 40], [*range(10, 30), 41]], "seed=0", "dropped_identical_after_cut"),
        ([[10], []], "seed=0", "dropped_empty_answer"),
        ([[10], [10]], "seed=0", "dropped_identical"),
        ([[10], range(10, 30)], "data.overlong=drop", "dropped_too_long"),
        ([[10], [11, 12]], "data.min_length=5", "dropped_too_short"),
    ],
)
def test_drops_are_counted_by_reason(words, answers, override, reason):
    assert fitted(words, [2, 3], answers, "data.max_length=16", override) == ([], {reason: 1})


@pytest.mark.parametrize(
    ("overlong", "count", "reason"),
    [("cut", 1, "cut_text"), ("drop", 0, "dropped_too_long"), ("window", 24, "split_into_windows")],
)
def test_25000_tokens_never_pass_the_models_limit(words, overlong, count, reason):
    rows, tally = fitted(words, [], [[5] * 25_000], "data.max_length=99999", f"data.overlong={overlong}", kind="text")
    assert (len(rows), tally) == (count, {reason: 1})
    assert all(len(row.ids) <= 2048 for row in rows)


def test_windows_overlap_and_teach_each_token_once(words):
    limits = ["data.max_length=6", "data.overlong=window", "data.stride=4"]
    rows, _ = fitted(words, [], [range(2, 13)], *limits, kind="text")
    assert [row.ids for row in rows] == [[2, 3, 4, 5, 6, 7], [6, 7, 8, 9, 10, 11], [10, 11, 12, 0]]
    assert [row.loss_mask for row in rows] == [[0, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [0, 0, 1, 1]]


def test_a_prompt_leaves_room_for_the_sampled_answer(words):
    found, tally = support.inputs(f"model.path={words}", "template=plain", "data.max_length=8"), Tally()
    (query,) = Prompter(found.policy.encoder, found.limits, 5).queries([question(spaced(range(2, 12)))], tally)
    assert (query.ids, tally) == ([9, 10, 11], {"cut_prompt": 1})


def test_a_prompt_that_keeps_its_start_keeps_the_cue_too(words):
    settings = ["template=plain", "template.prompt='{instruction} 98 99'", "data.truncation=keep_start"]
    found = support.inputs(f"model.path={words}", *settings, "data.max_prompt_length=5")
    (query,) = Prompter(found.policy.encoder, found.limits, 5).queries([question(spaced(range(2, 12)))], Tally())
    assert query.ids == [2, 3, 4, 98, 99]


@functools.cache
def real(model, template, role):
    prefix, choice = ("", "template") if role == "policy" else ("gold.", "template@gold.template")
    found = support.inputs(f"{prefix}model.path={model}", f"{choice}={template}")
    return getattr(found, role).encoder, found.limits


FAMILIES = [
    ("distilbert/distilgpt2", "hh"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "chat"),
    ("google-t5/t5-small", "hh"),
    ("google-bert/bert-base-uncased", "hh"),
]
WORDS = ["yes", "no", "tokenization", "42", "it", "\n", ".", "<|endoftext|>", "<|im_end|>", "</s>", "[SEP]", "café"]
phrases = st.lists(st.sampled_from(WORDS), max_size=12).map(lambda rest: " ".join(["so", *rest, "ok"]))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "template"), FAMILIES)
@given(asked=phrases, answer=phrases)
@settings(max_examples=60)
def test_the_mask_is_the_answer_and_its_end_marker(model, template, asked, answer):
    encoder, _ = real(model, template, "policy")
    tokenizer = encoder.vocabulary.tokenizer
    (encoded,) = encoder.answers([(question(asked), [answer])])[0]
    end = tokenizer.convert_tokens_to_ids(tokenizer.eos_token or tokenizer.sep_token)
    alone = tokenizer(" " * (template == "hh") + answer, add_special_tokens=False, split_special_tokens=True)
    # T5 spells "</s>" as the end token even when told not to; there it must become the unknown token.
    expected = [tokenizer.unk_token_id if token == end else token for token in alone.input_ids]
    assert [token for token, flag in zip(encoded.ids, encoded.loss_mask, strict=True) if flag] == [*expected, end]
    assert encoded.ids.count(end) == (3 if template == "chat" else 1)  # system, user and assistant turns


@pytest.mark.slow
@pytest.mark.parametrize(("model", "template"), FAMILIES)
@pytest.mark.parametrize("role", ["policy", "gold"])
@given(
    texts=st.tuples(phrases, phrases, phrases | st.text(max_size=30)),
    limit=st.integers(6, 90),
    prompt_limit=st.integers(1, 90),
    truncation=st.sampled_from(["keep_end", "keep_start", "answer"]),
)
@settings(max_examples=60)
def test_limits_hold_and_a_pair_shares_its_prompt(model, template, role, texts, limit, prompt_limit, truncation):
    encoder, limits = real(model, template, role)
    update = {"max_length": limit, "max_prompt_length": prompt_limit, "truncation": truncation}
    record, tally = Record("pair", question(texts[0]), texts[1:]), Tally()
    sides = next(examples([record], encoder, limits.model_copy(update=update), tally))
    if not sides:
        assert [reason[:7] for reason in tally] == ["dropped"]
        return
    prompts = [side.ids[: side.loss_mask.index(1)] for side in sides]
    assert prompts[0] == prompts[1] != []
    assert all(len(side.ids) == len(side.loss_mask) <= limit for side in sides)
    wholes = encoder.answers([(record.prompt, record.answers)])[0]
    assert bool(tally) == (max(len(whole.ids) for whole in wholes) > limit)
    scored, _ = fit_for_scoring(wholes[0], limit)
    assert (len(scored.ids), scored.ids[-1]) == (min(limit, len(wholes[0].ids)), wholes[0].ids[-1])
