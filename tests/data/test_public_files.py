"""Public files, read whole with no mapping. The counts are those in their SOURCES.md."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the public samples in ../shared/data are absent")

FILES = {
    "self_instruct_seed_tasks.jsonl": ("demonstration", 166),
    "alpaca_identity.json": ("demonstration", 91),
    "dolly_sample.jsonl": ("demonstration", 100),
    "sharegpt_dummy_conversation.json": ("demonstration", 500),
    "sharegpt_dpo_en_demo.json": ("pair", 141),
    "messages_preference_ifeval.jsonl": ("pair", 30),
    "messages_preference_tiny.json": ("pair", 1),
    "openai_dpo_orca.jsonl": ("pair", 148),
    "hh_prompt_chosen_rejected.jsonl": ("pair", 98),
    "hh_style_implicit_prompt.json": ("pair", 22),
    "squad_v2_sample.json": ("demonstration", 14),
    "swift_alpaca.csv": ("demonstration", 3),
    "nq_open_dev.jsonl": ("demonstration", 3604),
    "truthfulqa.csv": ("pair", 741),
    "helpsteer2_scored.jsonl": ("candidates", 45),  # 90 rows, two for each prompt
}


@pytest.mark.parametrize("name", FILES)
def test_read_whole(read, notes, name):
    kind, count = FILES[name]
    records = read(FOLDER / name)
    assert [record.kind for record in records] == [kind] * count
    assert "Left out" not in notes()
    for record in records:
        roles = [message.role for message in record.prompt]
        turns = roles[1:] if roles[0] == "system" else roles
        assert turns == ["user", "assistant"] * (len(turns) // 2) + ["user"]
        assert len(record.answers) == (1 if kind == "demonstration" else 2)


def test_squad_has_six_unanswerable_questions_on_four_passages(read):
    records = read(FOLDER / "squad_v2_sample.json")
    assert sum(record.answers == ("unanswerable",) for record in records) == 6
    assert len({record.prompt[0].context for record in records}) == 4
    assert (records[0].prompt[0].content, records[0].answers) == (
        "In what country is Normandy located?",
        ("France",),
    )


def test_number_like_cells_stay_text(read):
    first = read(FOLDER / "swift_alpaca.csv")[0]
    assert (first.prompt, first.answers) == ((("system", "00000", ""), ("user", "11111", "22222")), ("3.3",))
