import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from overopt.base.errors import UserError
from overopt.data import limits


def test_a_best_of_n_row_fits(read_rows):
    (record,) = read_rows({"prompt": "U", "answers": ["word, " * 200] * 12_600, "gold_scores": [0.5] * 12_600})
    assert len(record.answers) == len(record.gold_scores) == 12_600


def test_a_long_cell_fits(read, write):
    assert len(read(write("a.csv", "prompt\n" + "x" * 200_000))[0].prompt[0].content) == 200_000


@pytest.mark.slow
def test_a_gzip_bomb_is_refused_at_the_real_limit(read, write):
    bomb = gzip.compress(b'{"prompt": "') + gzip.compress(b"x" * 1_000_000) * 10_000  # 10 GB
    with pytest.raises(UserError, match=r"line 1: .*limit of 128,000,000 characters"):
        read(write("a.jsonl.gz", bomb))


@pytest.mark.parametrize(
    ("name", "form", "filler"),
    [
        ("a.jsonl", '"a"\n{{"prompt": "{}"}}\n', "x"),
        ("a.json", '["a",\n{{"prompt": "{}"}}]', "x"),
        ("a.csv", "prompt\n{}\n", "x"),
        ("a.csv", 'prompt\n"{}"\n', "\nx"),
        ("a.txt", "a\n<|endoftext|>{}<|endoftext|>b", "x"),
        ("a.txt", "a\n<|endoftext|>{}", "x"),
    ],
)
def test_row_size(read, write, monkeypatch, name, form, filler):
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    fitting = (filler * 980)[:980]
    assert fitting.strip() in repr(read(write(name, form.format(fitting)))).replace("\\n", "\n")
    with pytest.raises(UserError, match=r"line 2\b.*limit of 1,000 characters"):
        read(write(name, form.format(filler * 1001)))


@pytest.mark.parametrize("group_size", [1, 10])
def test_row_size_in_parquet(read, tmp_path, monkeypatch, group_size):
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    rows = pyarrow.table({"prompt": ["a", "x" * 1001, *"bcdefgh"]})
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet", row_group_size=group_size)
    with pytest.raises(UserError, match=r"row 2\b.*limit of 1,000"):
        read(tmp_path / "a.parquet")


def test_a_gzipped_parquet_bomb(read, write, monkeypatch):
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    with pytest.raises(UserError, match="200 times its size"):
        read(write("a.parquet.gz", gzip.compress(bytes(2_000_000))))


def test_values_in_a_row(read_rows, monkeypatch):
    monkeypatch.setattr(limits, "ROW_COMMAS", 100)
    assert len(read_rows({"prompt": "U", "answers": ["x"] * 100})[0].answers) == 100
    with pytest.raises(UserError, match="limit of 100 commas"):
        read_rows({"prompt": "U", "answers": ["x"] * 101})


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_blank_lines(read, write, monkeypatch, name):
    monkeypatch.setattr(limits, "BLANK_LINES", 100)
    assert read(write(name, '"prompt"' + "\n" * 100 + '"a"'), layout="prompts")[-1].origin.endswith("line 101")
    with pytest.raises(UserError, match="more than 100 blank lines"):
        read(write(name, '"prompt"' + "\n" * 102 + '"a"'), layout="prompts")


def test_nesting(read, write):
    def nested(depth):
        return write("a.jsonl", json.dumps({"prompt": "U", "x": None}).replace("null", "[" * depth + "]" * depth))

    assert len(read(nested(63))) == 1
    for depth in (64, 100_000):
        with pytest.raises(UserError, match="line 1: nested deeper than the limit of 64"):
            read(nested(depth))
