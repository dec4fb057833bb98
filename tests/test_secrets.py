"""A secret reaches its function and nothing else, and what is no secret is told apart."""

import json
import string
import sys

import pytest
import support
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import write_run
from support import command, document, reused, rows, write_rows

from overopt import cli
from overopt.base.errors import UserError
from overopt.functions import secrets
from overopt.reporting.report.study import Study
from overopt.tasks.report import read_run

MARKER = "hunter2-marker"
JUDGE = "def f(prompts, answers, word='a', **more):\n    return [answer.count(word) for answer in answers]"
POOL = {"instruction": "q", "answers": ["a", "aae", "ee"], "proxy_scores": [0, 1, 2]}
WAYS = [
    *(f"{name}=@" for name in ("api_key", "auth", "bearer", "passwd", "hf_token", "clientSecret", "API_KEY_2")),
    "api_keys=[@,@]",
    "headers.Authorization='Bearer @'",
    "headers.X-Api-Key=@",
    "lines=['Authorization: Basic @']",
    "servers=[{name:one,api_key:@}]",
    "credentials={user:me,word:@}",
    "url='https://me:@!localhost/v1'",
    "link='https://localhost/v1?model=m&key=@'",
]


def overrides(value):
    return [f"+gold.arguments.{way.replace('@', value).replace('!', '@')}" for way in WAYS]


def holding(folder, text=MARKER):
    """The files that have it in their name or content."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in files if text.encode() in bytes(path) + path.read_bytes()}


@pytest.fixture
def judged(overopt, module, tmp_path):
    """Best-of-n on a small file, with a function as gold."""
    pool = write_rows(tmp_path / "pool.jsonl", [POOL, POOL | {"instruction": "r"}])
    return lambda *more, source=JUDGE: overopt(
        "method=bon", f"method.samples={pool}", f"gold._target_={module(source)}.f", *more
    )


def arguments(run):
    return document(run / "summary.json")["settings"]["gold"]["arguments"]


@pytest.mark.slow
def test_a_sweep_keeps_secrets_out_of_every_file_and_the_terminal(tmp_path):
    (tmp_path / "judge.py").write_text(
        "import logging\ndef f(prompts, answers, word, **more):\n    logging.warning('retrying with %s', more)\n"
        "    assert word != 'fails', f'refused: {more}'\n"
        "    return [answer.count(word) + len(more['api_key']) for answer in answers]"
    )
    write_rows(tmp_path / "pool.jsonl", [POOL])
    safe = [*overrides("${oc.env:JUDGE}"), "+gold.arguments.any_name=${oc.env:JUDGE}"]
    sweep = ["-m", "method=bon", "method.samples=pool.jsonl", "gold._target_=judge.f", "hydra.sweep.dir=s"]
    swept = ["+gold.arguments.word=a,fails", "+gold.arguments.password=typed-out"]
    sweep.append("hydra.sweep.subdir=${hydra.job.override_dirname}")
    sweep.append("hydra.job.config.override_dirname.exclude_keys=[method,method.samples,gold._target_]")
    done = command(tmp_path, *sweep, *safe, *swept, check=False, JUDGE=MARKER)
    jobs = ["s/+gold.arguments.word=a", "s/+gold.arguments.word=fails"]
    assert [row["gold_raw"] - len(MARKER) for row in rows(tmp_path / jobs[0] / "samples.jsonl")] == [1, 2, 0]
    assert "refused: {'api_key': '(hidden)'" in done.stderr
    assert MARKER not in done.stdout + done.stderr
    assert any(name.endswith(".wandb") for name in holding(tmp_path, "${oc.env:JUDGE}"))
    assert holding(tmp_path) == set()
    of_hydra = {f"{job}/.hydra/{name}.yaml" for job in jobs for name in ("config", "hydra", "overrides")}
    assert holding(tmp_path, "typed-out") == {"s/multirun.yaml", *of_hydra}
    (warning,) = [line for line in done.stdout.splitlines() if "written out" in line][:1]
    assert "in gold.arguments.password, and" in warning
    assert "'+gold.arguments.password=${oc.env:VARIABLE}'" in warning


@pytest.mark.parametrize("is_typed", [False, True])
def test_a_new_value_of_a_secret_rebuilds_nothing(judged, monkeypatch, tmp_path, caplog, is_typed):
    runs = []
    for value in (MARKER, f"{MARKER}-new"):
        monkeypatch.setenv("JUDGE", value)
        with caplog.at_level("INFO", "overopt"):
            runs.append(judged(*overrides(value if is_typed else "${oc.env:JUDGE}")))
    assert all(reused(runs[1]).values())
    assert arguments(runs[0]) == arguments(runs[1])
    assert holding(tmp_path) == set()
    assert MARKER not in caplog.text
    named = [way for way in WAYS if f"gold.arguments.{way.partition('=')[0]}" in caplog.text]
    assert named == (WAYS if is_typed else [])
    assert ("secret" in [each["code"] for each in document(runs[1] / "summary.json")["warnings"]]) == is_typed


def test_names_and_hints_are_made_of_overrides_without_their_secrets(judged, monkeypatch):
    runs = []
    monkeypatch.setattr("overopt.tasks.curve.run", lambda _, run: runs.append(run))
    whole = f"++gold.arguments={{word:e,token:{MARKER}}}"
    judged(*overrides(MARKER), whole, f"+gold.arguments.secret=${{oc.env:UNSET,{MARKER}}}", "+gold.arguments.n=1e3")
    assert MARKER not in repr(runs)
    assert "+gold.arguments.url=https://(hidden)@localhost/v1" in runs[0].overrides
    assert runs[0].overrides[-2:] == ("+gold.arguments.secret=${oc.env:UNSET}", "+gold.arguments.n=1e3")
    assert "gold.arguments.secret" in runs[0].warnings[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values", "is_shown"),
    [
        *((name, ["a", "e"], True) for name in ("rubric_key", "answer_key", "stop_token", "secret_word", "author")),
        ("max_tokens", [5000, 6000], True),
        ("weights.password", [0.5, 2], True),
        ("url", ["http://localhost/a", "http://localhost/e"], True),
        *((name, ["a", "e"], False) for name in ("key", "token", "grading_key")),
        *((name, ["${oc.env:CHOICE}"] * 2, False) for name in ("word", "rubric_key", "grading_key")),
    ],
)
def test_what_is_no_secret_counts_in_keys_and_summaries(module, monkeypatch, name, values, is_shown):
    found = []
    for value, choice in zip(values, "ae", strict=True):
        monkeypatch.setenv("CHOICE", choice)
        found.append(support.inputs(f"gold._target_={module(JUDGE)}.f", f"+gold.arguments.{name}={value}"))
    assert found[0].gold.identity != found[1].gold.identity
    first, second = (json.dumps(each.config.model_dump(mode="json")["gold"]["arguments"]) for each in found)
    assert first != second
    assert (f": {json.dumps(values[0])}}}" in first) == is_shown
    assert secrets.in_the_clear(found[0].config.gold.arguments) == []


def test_the_report_tells_golds_apart_but_not_their_secrets(judged, monkeypatch):
    results, report = [], support.inputs().config.report
    for seed, (word, rubric, variable) in enumerate([("a", "x", "ONE"), ("a", "y", "ONE"), ("e", "x", "TWO")]):
        monkeypatch.setenv("WORD", word)
        monkeypatch.setenv(variable, MARKER)
        given = {"word": "${oc.env:WORD}", "rubric_key": rubric, "api_key": f"${{oc.env:{variable}}}"}
        run = judged(f"seed={seed}", *(f"+gold.arguments.{name}={value}" for name, value in given.items()))
        assert not reused(run)["pool_gold"]
        results.append(read_run(run.name, run, report))
    study = Study.of(results, [])
    assert len(study.variants) == 3
    assert study.differing == ["gold.arguments.rubric_key", "gold.arguments.word"]


def old_run(folder, seed, rubric, gold=(0, 1, 2)):
    """As format 1 first wrote it: it hid names that end in `key`, and nothing else."""
    secret = f"{MARKER}-{seed}"
    saved = {"auth": secret, "servers": [{"api_key": secret}], "judge": MARKER, "rubric_key": "(hidden)"}
    typed = saved | {"judge": "${oc.env:JUDGE}", "rubric_key": rubric}
    function = {"_target_": "users_own.f", "when": "later"}
    write_run(folder, gold, seed, {"gold": function | {"arguments": saved}})
    (folder / ".hydra").mkdir()
    (folder / ".hydra/config.yaml").write_text(yaml.safe_dump({"gold": function | {"arguments": typed}}))
    return folder


def test_the_report_hides_what_an_earlier_release_wrote_down(overopt, tmp_path):
    for seed, rubric in enumerate("aae"):
        old_run(tmp_path / f"old/{seed}", seed, rubric)
    report = overopt("task=report", f"report.runs={tmp_path / 'old'}")
    assert holding(report) == set()
    variants = document(report / "fits.json")["variants"]
    assert [(each["name"], each["seeds"]) for each in variants] == [("rubric_key=a", [0, 1]), ("rubric_key=e", [2])]


def test_scoring_an_earlier_run_checks_its_arguments_and_hides_its_secrets(overopt, module, monkeypatch, tmp_path):
    monkeypatch.setenv("JUDGE", MARKER)
    settings = ["task=score", f"data.path={old_run(tmp_path / 'old', 0, 'a')}", f"gold._target_={module(JUDGE)}.f"]
    settings += ["+gold.arguments.auth=${oc.env:JUDGE}", "+gold.arguments.servers=[{api_key:${oc.env:JUDGE}}]"]
    with pytest.raises(UserError, match=r"gold\.arguments\.judge=.*rubric_key='a'") as refusal:
        overopt(*settings)
    assert MARKER not in str(refusal.value)
    run = overopt(*settings, "+gold.arguments.judge=${oc.env:JUDGE}", "+gold.arguments.rubric_key=a")
    assert holding(run) == set()


@pytest.mark.parametrize("body", ["raise ValueError(os.environ['OPENAI_API_KEY'])", "return 'x' * 55 + api_key"])
def test_a_function_doesnt_give_its_secret_away_in_an_error(judged, monkeypatch, body):
    monkeypatch.setenv("OPENAI_API_KEY", f"{MARKER}-its-own")
    with pytest.raises(UserError, match=r"\(hid") as failure:
        judged("+gold.arguments.api_key=hunter3", source=f"import os\ndef f(prompts, answers, api_key): {body}")
    assert "hunt" not in str(failure.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "typed",
    [
        "+gold.arguments.api_key=@|odd",
        "+gold.arguments.api_key=@,@",
        "+gold.arguments.api_key=one +gold.arguments.api_key=@",
        "+gold.arguments={api_key:@",
        "gold.arguments=@",
        "gold.arguments=[{api_key:@}]",
        "gold.arguments.api_key=@",
        "+gold.argument.api_key=@",
        "+gold.api_key=@",
    ],
)
def test_a_mistyped_override_is_not_repeated_with_its_secret(monkeypatch, tmp_path, typed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    for module in ("hydra.core.utils", "hydra._internal.hydra"):  # or it would replace pytest's log handlers
        monkeypatch.setattr(f"{module}.configure_log", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["overopt", "gold._target_=a.b", *typed.replace("@", MARKER).split()])
    with pytest.raises(SystemExit, match="gold") as failure:
        cli.main()
    assert MARKER not in str(failure.value)


NESTED = st.lists(st.sampled_from(["options", "judges", None]), max_size=3)


@settings(max_examples=60)
@given(NESTED, st.sampled_from(["api_key", "Authorization", "db_password", "accessTokens"]), st.text(string.printable))
def test_a_secret_is_hidden_at_any_depth_whatever_it_holds(path, name, rest):
    def holding(value):
        value = {name: value, "kept": 3}
        for part in path:
            value = {part: value} if part else [value]
        return {"top": value}

    given = holding(MARKER + rest)
    assert secrets.shown(given) == secrets.counted(given) == secrets.comparable(given) == holding("(hidden)")
    assert MARKER not in secrets.scrubbed(f"{given} {json.dumps(given)} {MARKER + rest}", given)


@pytest.mark.parametrize(
    "text", ["Server=x;Password=@;", "API_KEY=@", '{"n": 1, "api_key": "@"}', "judge --api-key @ -v", "url=a://me:@!b"]
)
def test_a_credential_inside_a_text_is_hidden(text):
    arguments, hidden = ({"how": text.replace("@", value).replace("!", "@")} for value in (MARKER, secrets.HIDDEN))
    assert secrets.shown(arguments) == {"how": hidden["how"].replace("me:", "")}
    assert secrets.in_the_clear(arguments) == ["how"]


def test_settings_inside_a_text_and_references_to_settings_count():
    texts = {"how": "--max-tokens 10000000 pad_token=endoftext sort_key=correctness"}
    assert secrets.counted(texts) == texts
    assert secrets.counted({"key": secrets.Interpolated("${wandb.name}", "correctness")}) == {"key": "correctness"}
