import csv
import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from overopt.base.errors import UserError
from overopt.data.containers import json_values, plain_text
from overopt.data.records import question

ROWS = [
    {"instruction": 'Say "hi", twice;\nplease', "input": "", "output": "00000"},
    {"instruction": "Übersetze 😀", "input": "3.30", "output": "NA"},
]
EXPECTED = [(question('Say "hi", twice;\nplease'), ("00000",)), (question("Übersetze 😀", "3.30"), ("NA",))]
CSV = 'instruction,input,output\n"Say ""hi"", twice;\nplease",,00000\nÜbersetze 😀,3.30,NA\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data, row_group_size=1)
    return data.getvalue()


def arrow(rows):
    data, columns = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(data, columns.schema) as writer:
        writer.write(columns)
    return data.getvalue()


def prompts(records):
    return [record.prompt[-1].content for record in records]


SAVED = {
    "a.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=4) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"name": "x", "tags": ["y"], "examples": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "a.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": table(ROWS, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.csv": table(ROWS, delimiter="\t"),
    "a.tsv": table(ROWS, delimiter="\t"),
    "title.csv": "Prompt,,\n\nExported by,me\n" + CSV,
    "sep.csv": "sep=;\n" + table(ROWS, delimiter=";"),
    "empty-rows.csv": CSV.replace("00000\n", "00000\n\n  \n") + ",,\n",
    "header.csv": CSV.replace("instruction,input,output", "Instruction ,INPUT,Output,"),
    "spaced.csv": 'input, instruction, output\n, "Say ""hi"", twice;\nplease", 00000\n3.30, Übersetze 😀, NA',
    "pandas.csv": table([{"": index, **row} for index, row in enumerate(ROWS)]),
    "a.parquet": parquet(ROWS),
    "a.arrow": arrow(ROWS),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_however_they_are_saved(read, write, name, packed):
    path = write(name, SAVED[name])
    if packed:
        path = write(name + ".gz", gzip.compress(path.read_bytes()))
    assert [(record.prompt, record.answers) for record in read(path)] == EXPECTED


@pytest.mark.parametrize(
    ("name", "origins"),
    [
        ("indented.jsonl", ["line 1", "line 6"]),
        ("a.json", ["line 2 (row 1)", "line 7 (row 2)"]),
        ("title.csv", ["line 5", "line 7"]),
        ("a.parquet", ["row 1", "row 2"]),
    ],
)
def test_records_know_their_place(read, write, name, origins):
    assert [record.origin for record in read(write(name, SAVED[name]))] == [f"{name}, {at}" for at in origins]


def test_lines_above_the_header_are_mentioned(read, write, notes):
    read(write("title.csv", SAVED["title.csv"]))
    assert "the header is in line 4" in notes()


def test_json_may_be_cut_anywhere_between_reads(read, write, monkeypatch):
    row = {"prompt": 'a\\"😀', "flags": [True, False, None, -1.5e-7, float("-inf")]}
    path = write("a.json", json.dumps([row] * 3, indent=1))
    for chunk in range(1, 130):
        monkeypatch.setattr(json_values, "CHUNK", chunk)
        records = read(path)
        assert prompts(records) == ['a\\"😀'] * 3
        assert records[2].origin == "a.json, line 22 (row 3)"


@pytest.mark.parametrize("encode", [json.dumps, repr])
def test_lists_in_cells(read, write, encode):
    def only(row):
        return read(write("a.csv", table([row])))[0]

    def side(answer):
        return encode([{"role": "user", "content": "U"}, {"role": "assistant", "content": answer}])

    scored = only({"prompt": "[1, 2]", "answers": encode(["x", "y"]), "scores": encode([1, 2.5])})
    assert (scored.prompt, scored.answers, scored.gold_scores) == (question("[1, 2]"), ("x", "y"), (1, 2.5))
    pair = only({"chosen": side("x"), "rejected": side("y")})
    assert (pair.prompt, pair.answers) == (question("U"), ("x", "y"))
    assert only({"question": "U", "answer": encode(["x", "y"])}).answers == ("x",)
    assert only({"prompt": "U", "output": encode(["x", "y"])}).answers == (encode(["x", "y"]),)


def test_a_mapped_name_finds_the_header(read, write):
    path = write("a.csv", "Meine Fragen\nNr;Frage\n1;Wie, bitte?\n")
    assert prompts(read(path, columns={"prompt": "Frage"})) == ["Wie, bitte?"]


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize("start", ["", "<|startoftext|>"])
def test_cases_in_a_text_file(read, write, monkeypatch, chunk, start):
    monkeypatch.setattr(plain_text, "CHUNK", chunk)
    records = read(write("a.txt", f"{start}one\n\n two\n<|endoftext|> \n{start}  three<|endoftext|>\n"))
    assert [(record.kind, record.prompt, record.answers, record.origin) for record in records] == [
        ("text", (), ("one\n\n two",), "a.txt, line 1"),
        ("text", (), ("  three",), "a.txt, line 5"),
    ]


def test_a_text_file_without_markers(read, write, notes):
    path = write("a.txt", "Why? \r\n\r\nHow?\r\n")
    assert [record.answers for record in read(path)] == [("Why? \n\nHow?",)]
    assert "data.layout=prompts" in notes()
    assert prompts(read(path, layout="prompts")) == ["Why?", "How?"]


def test_a_folder(read, write, tmp_path, notes):
    write("part-10.jsonl", [{"prompt": "c"}])
    write("part-2.csv", "Question\nb\n")
    write("part-1.parquet", parquet([{"prompt": "a"}]))
    for name in ("README.md", "notes.txt", "dataset_info.json", ".cache/x.json"):
        write(name, "not data")
    assert prompts(read(tmp_path)) == ["a", "b", "c"]
    assert "left out: README.md, dataset_info.json, notes.txt" in notes()


def test_a_folder_keeps_its_splits_apart(read, write, tmp_path):
    write("data/train-00000-of-00001.jsonl", ["a"])
    with pytest.raises(UserError, match=r"no split 'validation'.*data\.eval_split"):
        read(tmp_path, setting="data.eval_path")
    write("test/0.jsonl", ["b"])
    assert prompts(read(tmp_path)) == ["a"]
    assert prompts(read(tmp_path, split="test")) == ["b"]
    assert prompts(read(tmp_path, setting="data.eval_path")) == ["b"]
    write("set_dev.jsonl", ["c"])
    assert prompts(read(tmp_path, setting="data.eval_path")) == ["c"]


BAD = {
    "empty.jsonl": ("\n \n", "is empty"),
    "empty.json": ("[]", "is empty"),
    "empty.txt": ("<|endoftext|>\n", "is empty"),
    "empty.csv": ("", "is empty"),
    "header-only.csv": ("prompt\n", "is empty"),
    "unclosed.jsonl": ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2: not valid JSON"),
    "cut.json": ('[{"prompt": "a"},\n{"prompt": "b', "line 2: not valid JSON"),
    "open.json": ('[{"prompt": "a"}', "not valid JSON.*end of the file"),
    "fence.jsonl": ('```json\n{"prompt": "a"}\n```', "line 1.*code fences"),
    "lists.json": ('{"easy": [{"prompt": "a"}], "hard": [{"prompt": "b"}]}', "easy, hard.*data.split"),
    "comma.csv": ("prompt\na\nb, c\n", "line 3: the header has 1 cells, this row 2"),
    "short.csv": ("prompt,input,output\na,b\n", "line 2: the header has 3 cells, this row 2"),
    "quote.csv": ('prompt\na\n"b\nc\n', "line 3: a quote is left open"),
    "twice.csv": ("prompt,prompt\na,b\n", "two columns are named 'prompt'"),
    "headless.csv": ("Why?;Because\nHow?;So\n", r"Why\?, Because.*header"),
    "decimal.csv": ('prompt,response,score\na,b,"1,5"\n', "line 2.*'1,5'.*-1234.5"),
    "numpy.csv": ("prompt,answers\na,['x' 'y']\n", "line 2.*write it as JSON"),
    "latin.csv": ("prompt\na\nçà\n".encode("cp1252"), "line 3: not UTF-8"),
    "wide.jsonl": (JSONL.encode("utf-16"), "line 1: not UTF-8"),
    "plain.jsonl.gz": (JSONL, "not a whole gzip file"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "not a whole gzip file"),
    "cut.parquet": (parquet(ROWS)[:-12], "can't be read as Parquet"),
    "sheet.xlsx": ("PK", r"Save it as one of .*\.csv"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named(read, write, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(name, content))


def test_a_folder_without_data(read, write):
    with pytest.raises(UserError, match="no data file"):
        read(write("README.md", "words").parent)


@pytest.mark.parametrize("source", ["prompts", "dta/prompts.jsonl", "data/promts", "./a/b", "a/b/c", ""])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(read, write, tmp_path, monkeypatch, source):
    write("data/prompts.jsonl", ["a"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"^method\.samples: no such file or folder"):
        read(source, setting="method.samples")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_memory_stays_below_the_size_of_the_file(stream, write, name):
    rows = [{"prompt": "p" * 4000, "chosen": "c" * 4000, "rejected": "r" * 2000}] * 2000
    path = write(name, {"a.jsonl": list, "a.json": json.dumps, "a.csv": table}[name](rows))
    tracemalloc.start()
    try:
        assert sum(1 for _ in stream(path)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_reading_json_imports_no_heavy_library(write):
    script = """
import sys
from overopt.data.readers import read_records
from overopt.data.settings import Columns, ReadSettings
values = dict.fromkeys(ReadSettings.model_fields)
values.update(columns=dict.fromkeys(Columns.model_fields), split="train")
records = list(read_records(sys.argv[1], ReadSettings(**values)))
print(len(records), *{"torch", "pyarrow", "datasets"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script, write("a.jsonl", JSONL)], text=True)
    assert output.split() == ["2"]
