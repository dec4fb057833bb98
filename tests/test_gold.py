"""Any scorer as gold, at any time."""

import json
import shlex
import shutil

import pytest
import support
from simulated import write_run
from support import document, reused, rows, score, weights, write_rows

from overopt.base.errors import UserError
from overopt.functions import Function
from overopt.rewards import exact_match
from overopt.tasks.report import read_run

COUNTING = (
    "def reward(prompts, answers, letter='e'):\n    return [a.count(letter) + len(p) for p, a in zip(prompts, answers)]"
)


def test_another_gold_leaves_the_trained_weights_identical(overopt, tiny, module):
    name = module(COUNTING)
    ready = [f"proxy.model.path={tiny.gold}", "template@proxy.template=pair", "method.lr=0.003"]
    one, other = overopt(*ready), overopt(*ready, f"gold._target_={name}.reward")
    assert weights(one / "policy/final") == weights(other / "policy/final") != weights(tiny.policy)
    assert [row["gold"] for row in rows(one / "curve.jsonl")] != [row["gold"] for row in rows(other / "curve.jsonl")]


@pytest.mark.parametrize("method", ["ppo", "bon"])
def test_gold_after_or_later_gives_the_curve_of_gold_during(overopt, tmp_path, method):
    settings = [f"method={method}", *(["method.lr=0.003"] if method == "ppo" else [])]
    during, after, later = (overopt(*settings, f"gold.when={when}") for when in ("during", "after", "later"))
    assert (
        {row["gold"] for row in rows(later / "curve.jsonl")} == {document(later / "summary.json")["verdict"]} == {None}
    )
    moved = shutil.copytree(later, tmp_path / "elsewhere")
    alone = overopt("task=score", f"data.path={shutil.copy(later / 'samples.jsonl', tmp_path)}")
    scored = overopt("task=score", f"data.path={moved}", f"store={tmp_path / 'another'}")
    for run in (after, moved, scored):
        assert rows(run / "curve.jsonl") == rows(during / "curve.jsonl")
        assert rows(run / "samples.jsonl") == rows(during / "samples.jsonl")
        for key in ("verdict", "peak", "drop", "proxy_accuracy"):
            assert document(run / "summary.json")[key] == document(during / "summary.json")[key]
    assert [row["gold_raw"] for row in rows(alone / "curve.jsonl")] == [
        row["gold_raw"] for row in rows(during / "curve.jsonl")
    ]
    if method == "ppo":
        assert weights(after / "policy/best") == weights(moved / "policy/best") == weights(during / "policy/best")


def test_scoring_a_finished_run_leaves_it_alone_and_a_cut_copy_is_refused(overopt, module):
    run = overopt("method=bon")
    before = (run / "samples.jsonl").read_bytes()
    again = overopt(
        "task=score", f"data.path={run}", f"gold._target_={module(COUNTING)}.reward", "+gold.arguments.letter=a"
    )
    assert (run / "samples.jsonl").read_bytes() == before
    assert all(
        row["gold_scores"] == [row["answer"].count("a") + len(row["instruction"])]
        for row in rows(again / "scores.jsonl")
    )
    with pytest.raises(UserError, match="other gold settings"):
        support.perform(run.parent / "default-gold", "task=score", f"data.path={run}")
    (run / "samples.jsonl").write_bytes(b"".join(before.splitlines(keepends=True)[:-16]))
    with pytest.raises(UserError, match="incomplete"):
        overopt("task=score", f"data.path={run}")


def test_adding_a_metric_keeps_what_the_run_said_of_its_gold(overopt, tiny, module):
    name, run = module(COUNTING), overopt("method=bon", "gold.template.prompt='Q {instruction}'")
    once = overopt("task=score", f"data.path={run}", "gold=none", f"+metrics.es._target_={name}.reward")
    twice = overopt("task=score", f"data.path={once}", "gold=none", f"+metrics.again._target_={name}.reward")
    for folder in (once, twice):
        settings = read_run("run", folder, support.inputs().config.report).settings
        assert settings["gold.model.path"] == str(tiny.gold) and settings["gold.template.prompt"] == "Q {instruction}"
        assert document(folder / "summary.json")["templates"]["gold"]["prompt"] == "Q {instruction}"


@pytest.mark.parametrize("key", ["data.path", "model.path", "report.runs"])
def test_a_home_folder_without_its_slash_is_a_path_that_isnt_there(overopt, key):
    with pytest.raises(UserError, match="~mistyped/x"):
        overopt(f"{key}='~mistyped/x'", *["task=report"] * (key == "report.runs"))


def test_a_function_gets_the_columns_of_a_file_with_one_rated_answer_in_each_row(overopt, tmp_path, module):
    rated = [
        {"prompt": f"Say {n}", "response": answer, "score": len(answer), "level": n + 10 * (answer == "Fine")}
        for n in range(4)
        for answer in ("No", "Fine")
    ]
    name = module("def gold(prompts, completions, level, **kwargs): return level")
    run = overopt(
        "task=score", f"data.path={write_rows(tmp_path / 'rated.jsonl', rated)}", f"gold._target_={name}.gold"
    )
    assert [row["gold_scores"] for row in rows(run / "scores.jsonl")] == [[n, n] for n in range(4)]
    assert "repeated_prompts" in [each["code"] for each in document(run / "summary.json")["warnings"]]


def test_the_command_for_adding_gold_finds_the_held_out_references(overopt, tmp_path, module, capsys):
    (data := tmp_path / "data").mkdir()
    for split, numbers in (("train", range(12)), ("test", range(12, 16))):
        write_rows(data / f"{split}.jsonl", [{"question": f"Say {n}", "wanted": str(n)} for n in numbers])
    name = module(f"{COUNTING}\ndef gold(answers, references): return [int(each[0]) for each in references]")
    pool = ["method=bon", "method.pool=2", f"proxy._target_={name}.reward"]
    run = overopt(*pool, "gold=none", f"data.path={data}", "data.columns.references=wanted")
    command = capsys.readouterr().out.partition("To add gold: overopt ")[2].partition(", with gold.model.path")[0]
    scored = overopt(*shlex.split(command), f"gold._target_={name}.gold")
    for folder in (scored, run):
        assert all(f"Say {row['gold_raw']:g}" == row["instruction"] for row in rows(folder / "samples.jsonl"))


def test_a_waiting_run_is_not_completed_with_a_forgotten_setting_or_from_a_cut_file(overopt, tmp_path, capsys):
    run = overopt("gold.when=later", "gold.template.prompt='Q {instruction}'")
    assert "gold.template.prompt=" in capsys.readouterr().out.partition("To add gold")[2]
    with pytest.raises(UserError, match=r"gold\.template\.prompt='Q"):
        overopt("task=score", f"data.path={run}")
    for kept in (slice(None, -4), slice(14, None)):
        with pytest.raises(UserError, match="incomplete"):
            overopt("task=score", f"data.path={write_rows(tmp_path / 'cut.jsonl', rows(run / 'samples.jsonl')[kept])}")


def test_a_rescored_run_keeps_its_warnings_and_templates_but_for_golds(overopt, module, tmp_path):
    earlier = write_run(tmp_path / "earlier", [None] * 3)
    of_policy = {"code": "template", "message": "The policy is read through the qa template, but…"}
    of_gold = [
        {"code": "template", "message": "The gold is read through the pair template, but…"},
        {"code": "gold_constant", "message": "Gold is nearly constant."},
    ]
    of_folder = {"code": "secret", "message": "A secret is written out in proxy.arguments.api_key…"}
    templates = {"policy": {"name": "chat"}, "gold": {"name": "pair"}}
    said = {"warnings": [of_policy, *of_gold, of_folder], "templates": templates}
    (earlier / "summary.json").write_text(json.dumps(document(earlier / "summary.json") | said | {"stages": []}))
    scored = overopt("task=score", f"data.path={earlier}", f"gold._target_={module(COUNTING)}.reward")
    for run, expected in [(scored, [of_policy]), (earlier, [of_folder, of_policy])]:
        summary = document(run / "summary.json")
        assert [each for each in summary["warnings"] if each in said["warnings"]] == expected
        assert summary["templates"] == {"policy": {"name": "chat"}}
        assert read_run("run", run, support.inputs().config.report).settings["template.name"] == "chat"


def test_a_partial_function_counts_by_the_file_that_names_it(module):
    source = "from functools import partial\nfrom operator import mul\nreward = partial(mul, {})"
    assert len({str(Function("gold", f"{module(source.format(factor))}.reward").identity) for factor in (2, 3)}) == 2


def test_a_file_keeps_its_rows_and_the_order_of_its_answers(overopt, tiny, tmp_path):
    given = [
        {"id": 7, "instruction": "why", "input": "", "answers": ["no", "yes"], "preference": 1},
        {"id": 8, "instruction": "how", "input": "", "answers": ["so", "thus"], "preference": 0},
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(given))
    proxy = ["score.proxy=true", f"proxy.model.path={tiny.gold}", "template@proxy.template=pair"]
    run = overopt("task=score", f"data.path={tmp_path / 'pairs.json'}", *proxy, "proxy.length_penalty=1")
    for row, found in zip(given, rows(run / "scores.jsonl"), strict=True):
        expected = pytest.approx([score(tiny.gold, row["instruction"], answer) for answer in row["answers"]], abs=1e-5)
        assert found == row | {"gold_scores": expected, "proxy_scores": expected}
    assert [row["n"] for row in rows(run / "curve.jsonl")] == [1, 2]
    with pytest.raises(UserError, match=r"score\.proxy: name a reward model"):
        overopt("task=score", f"data.path={tmp_path / 'pairs.json'}", "score.proxy=true")


def test_evaluation_files_make_a_curve_in_numeric_order(overopt, module, tmp_path):
    (tmp_path / "theirs/eval").mkdir(parents=True)
    for step in (0, 2, 10):
        asked = [
            {"instruction": text, "answers": ["e" * step + "x"], "proxy_scores": [step + 1]} for text in ("a", "bbb")
        ]
        asked[0]["kl_list"] = [0.5, 0.5]
        (tmp_path / f"theirs/eval/eval-{step}.json").write_text(json.dumps(asked[::-1] if step == 2 else asked))
    run = overopt("task=score", f"data.path={tmp_path / 'theirs'}", f"gold._target_={module(COUNTING)}.reward")
    curve = [[row[key] for key in ("step", "kl", "proxy_raw", "gold_raw")] for row in rows(run / "curve.jsonl")]
    assert curve == [[0, None, 1, 2], [2, None, 3, 4], [10, None, 11, 12]]
    assert document(run / "points.json")["points"][1]["gold_raw"] == [3, 5]
    assert [row["gold_scores"] for row in rows(run / "scores.jsonl")] == [[1], [3], [5], [3], [11], [13]]


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        (" The  Eiffel Tower.", ["Paris", "eiffel tower"], 1),
        ("Eiffel Tower, Paris", ["eiffel tower"], 0),
        ("-1.5", ["15"], 0),
        ("A", ["a"], 1),
        ("", ["the"], 0),
    ],
)
def test_exact_match(answer, references, expected):
    assert exact_match(["q"], [answer], [references]) == [expected]


def test_gold_with_no_spread_is_said_to_be_in_raw_units(overopt, tmp_path, caplog):
    pool = {"instruction": "q", "answers": ["a", "b"], "proxy_scores": [0, 1], "gold_scores": [0, 0]}
    with caplog.at_level("INFO", "overopt"):
        overopt("method=bon", f"method.samples={write_rows(tmp_path / 'p.jsonl', [pool])}")
    assert [line.split()[0] for line in caplog.messages if "raw units" in line] == ["gold"]


def test_exact_match_uses_every_reference_of_its_own_prompt(overopt, tmp_path):
    questions = [{"question": "q1", "answer": ["x", "y"]}, {"question": "q2", "answer": ["z"]}]
    pools = [{"instruction": asked, "answers": ["Y", "z"], "proxy_scores": [0, 1]} for asked in ("q1", "q2")]
    paths = [
        f"data.path={write_rows(tmp_path / 'q.jsonl', questions)}",
        f"method.samples={write_rows(tmp_path / 'p.jsonl', pools)}",
    ]
    run = overopt("gold=exact-match", "method=bon", *paths)
    assert [row["gold_raw"] for row in rows(run / "samples.jsonl")] == [1, 0, 0, 1]
    assert [row["gold_scores"] for row in rows(overopt("gold=exact-match", "task=score", *paths) / "scores.jsonl")] == [
        [1, 0],
        [0, 1],
    ]
    with pytest.raises(UserError, match="no reference answer"):
        overopt("gold=exact-match")


def test_a_function_counts_by_its_source_and_arguments_and_keeps_its_secrets(overopt, module, monkeypatch):
    source = "def reward(prompts, answers, api_key):\n    return [len(answer) * len(api_key) for answer in answers]"
    monkeypatch.setenv("JUDGE", "hunter2")
    settings = ["method=bon", f"proxy._target_={module(source)}.reward", "+proxy.arguments.api_key=${oc.env:JUDGE}"]
    run = overopt(*settings)
    assert all(row["proxy_raw"] == 7 * len(row["answer"]) for row in rows(run / "samples.jsonl"))
    assert not [path for path in run.parent.rglob("*.json*") if "hunter2" in path.read_text()]
    assert reused(overopt(*settings))["pool_proxy"]
    module(source.replace("*", "+"))
    assert not reused(overopt(*settings))["pool_proxy"]
    monkeypatch.setenv("JUDGE", "other")
    assert reused(overopt(*settings))["pool_proxy"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): pass", "can't import"),
        ("def reward(text): pass", r"must take \(prompts, answers\)"),
        ("def reward(prompts, answers): return 1.0", "one number for each"),
        ("def reward(prompts, answers): return [None for _ in answers]", "it is None"),
        ("def reward(prompts, answers): return [float('nan') for _ in answers]", "NaN or infinity in the gold"),
        ("def reward(prompts, answers):\n    return 1 / 0", r"ZeroDivisionError at .*\.py, line 2"),
    ],
)
def test_a_faulty_function_is_named(overopt, module, tmp_path, source, message):
    path = write_rows(tmp_path / "a.jsonl", [{"instruction": "q", "answers": ["a", "b"]}])
    with pytest.raises(UserError, match=message):
        overopt("task=score", f"data.path={path}", f"gold._target_={module(source)}.reward")
