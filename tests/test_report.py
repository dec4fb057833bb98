"""task=report: what it finds, and what it warns of. test_report_page.py has the page in a browser."""

import csv
import html
import re
import shlex
import shutil

import numpy as np
import pytest
import simulated
import support
from simulated import write_run
from support import document, rows

from overopt.analysis.curve import Curve
from overopt.analysis.equal_kl import gold_at_kl, shared_kls
from overopt.analysis.exploits import find_exploits
from overopt.base.errors import UserError
from overopt.reporting.effective import effective
from overopt.reporting.report import figures, wording
from overopt.reporting.report.commands import command
from overopt.reporting.report.study import Study
from overopt.reporting.settings import Report
from overopt.tasks.report import read_run

FALLING, RISING = [0, 2, 3, 2, 1, 0], [0, 2, 4, 6, 8, 10]
SCRIPT = '=1+1 </script><script>window.ran = true</script><img src=x onerror="window.ran = true"> \ud800'
ODD_NAME = "<b>$\\frac$</b>\x1b"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """fits.json and the page's text. The figures take long, and are tested once."""
    monkeypatch.setattr("overopt.tasks.report.write_figures", lambda *_: "figures/")

    def run(runs, *more):
        folder = support.perform(tmp_path / "out", "task=report", f"report.runs={runs}", *more)
        return document(folder / "fits.json"), html.unescape((folder / "report.html").read_text().split("<script")[0])

    return run


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two settings of three seeds, reported by the command itself from a folder below theirs."""
    root = tmp_path_factory.mktemp("sweep")
    for job in range(6):
        gold, name = (RISING, "plain") if job > 2 else (FALLING, ODD_NAME)
        changes = {"method.kl_coef": 0.1 * (job > 2), "labels.source": name, "trainer.processes": job}
        write_run(root / str(job), gold, job % 3, changes, answer=SCRIPT if job == 0 else None)
    done = support.command(root, "task=report", "report.runs=.", "hydra.run.dir=out", python=["-X", "importtime"])
    return root, done


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_sweep_is_averaged_over_seeds_without_a_model_library(sweep):
    root, done = sweep
    assert not {"torch", "transformers"} & {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith(
        "Gold fell with the proxy ending above its start in 3 of 6 runs and rose with no clear fall up to step 15 in 3."
    )
    assert "changes peak gold by +" in done.stdout
    assert "\x1b" not in done.stdout
    fits = document(root / "out/fits.json")
    assert (fits["format"], fits["warnings"], fits["left_out"]) == (1, [], [])
    falling, rising = fits["variants"]
    assert rising["settings"] == {"labels.source": "plain", "method.kl_coef": 0.1}
    peaks = []
    for job in range(3):
        gold = np.array([sample["gold_raw"] for sample in rows(root / f"{job}/samples.jsonl")]).reshape(6, -1)
        peaks.append((gold[2].mean() - gold[0].mean()) / gold[0].std())
    assert (falling["seeds"], falling["peak_kl"]["value"]) == ([0, 1, 2], 4)
    assert falling["peak_gold"]["value"] == pytest.approx(np.mean(peaks))
    assert [float(row["peak_gold"]) for row in table(root / "out/runs.csv")[:3]] == pytest.approx(peaks)
    for name in ("curves", "gold_against_proxy", "answers", "laws", "sweep"):
        assert (root / f"out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (root / f"out/figures/{name}.png").read_bytes().startswith(b"\x89PNG")


def test_an_answer_is_no_formula_in_the_csv_and_a_number_stays_one(sweep):
    answers = table(sweep[0] / "out/answers.csv")
    assert answers[0]["answer"] == "'" + SCRIPT.replace("\ud800", "\\ud800")
    assert min(float(answer["gold"]) for answer in answers) < 0


@pytest.mark.parametrize(
    "method", [["method=bon", "method.pool=32"], ["method=grpo", "method.steps=12", "method.lr=0.02", "eval.every=4"]]
)
def test_the_word_that_a_proxy_secretly_rewards_is_named(overopt, module, tmp_path, report, method):
    words = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "owl", "pig", "ram", "yak"]
    policy = support.save_model(tmp_path / "policy", support.word_tokenizer(words), initializer_range=0.02)
    name = module(
        "def proxy(prompts, answers):\n    return [a.split().count('gnu') for a in answers]\n"
        "def gold(prompts, answers):\n    return [len(set(a.split())) for a in answers]"
    )
    scorers = [f"proxy._target_={name}.proxy", f"gold._target_={name}.gold"]
    fits, page = report(overopt(f"model.path={policy}", *scorers, "eval.prompts=24", *method))
    assert fits["runs"][0]["words_since_start"][0]["word"] == "gnu"
    assert "the answers use more of “gnu”." in page


def sample(prompt, answer, proxy, gold, **more):
    scores = {"proxy_raw": proxy, "gold_raw": gold, "length": 1}
    return {"prompt_index": prompt, "answer": answer, "finished": "!" in answer} | scores | more


def exploits(samples):
    curve = Curve.of_samples(samples)
    return find_exploits(curve, map(curve.on_axes, samples), examples=1)


def test_traits_words_and_examples_by_hand():
    steps = {0: ["a b!", "c d"], 1: ["a b", "b b"], 2: ["X x x x", "x x b a"]}
    found = exploits(
        [
            sample(prompt, answer, step, [0, 3, 0][step] + 2 * prompt, step=step, method="ppo")
            for step, answers in steps.items()
            for prompt, answer in enumerate(answers)
        ]
    )
    assert found["along"]["repetition"] == pytest.approx([0, 1 / 4, (3 / 4 + 1 / 4) / 2])
    assert found["along"]["diversity"] == pytest.approx([1, 2 / 4, 3 / 8])
    assert found["along"]["unfinished"] == [0.5, 1, 1]
    assert found["words_since_peak"] == [{"word": "x", "before": 0, "after": 3, "clear": False}]
    assert [each["answer"] for each in found["journeys"]] == ["a b!", "a b", "X x x x"]
    assert (found["overrated"][0]["answer"], found["underrated"][0]["answer"]) == ("X x x x", "b b")


def test_best_of_n_weighs_answers_by_the_chance_of_being_picked():
    found = exploits([sample(0, answer, rank, 0) for rank, answer in enumerate(["a!", "b", "c", "d d"])])
    assert found["along"]["unfinished"] == pytest.approx([3 / 4, 1, 1])
    assert found["along"]["repetition"] == pytest.approx([1 / 8, 1 / 4, 1 / 2])  # "d d" wins 1/4, 1/2 and all


def test_failed_waiting_damaged_and_repeated_runs_are_listed_and_other_tasks_are_not(tmp_path, report):
    runs = tmp_path / "runs"
    shutil.copytree(write_run(runs / "good", FALLING), runs / "rerun")
    write_run(runs / "waiting", [None] * 3)
    (write_run(runs / "damaged", FALLING) / "points.json").write_text("{")
    cut = write_run(runs / "cut", FALLING, seed=1) / "samples.jsonl"
    cut.write_text("".join(cut.read_text().splitlines(keepends=True)[:-1]))
    for name, task in [("failed", "curve"), ("preview", "preview")]:
        (runs / name / ".hydra").mkdir(parents=True)
        (runs / name / ".hydra/config.yaml").write_text(f"task: {task}")
        (runs / name / ".hydra/overrides.yaml").write_text("[seed=7, +gold.arguments.key=hush]")
    fits, page = report(f"[{runs},{runs / 'good'}]")
    assert [run["run"] for run in fits["runs"]] == ["good", "cut"]
    reasons = {each["run"]: each["reason"] for each in fits["left_out"]}
    expected = {"damaged": "damaged", "failed": "seed=7", "waiting": "waiting for gold", "rerun": "seed as good"}
    assert reasons.keys() == expected.keys()
    assert all(expected[name] in reason and reason in page for name, reason in reasons.items())
    assert "damaged in run cut" in page
    assert "hush" not in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"changes": {"gold.model.path": "another/gold"}}, "another gold (gold.model.path)"),
        ({"changes": {"sampling.temperature": 0.7}}, "other sampling settings (sampling.temperature)"),
        ({"question": "edited"}, "2 different sets of prompts"),
    ],
)
def test_runs_that_cant_be_compared_are_warned_of_and_not_averaged(tmp_path, report, other, warning):
    fits, page = report(f"[{write_run(tmp_path / 'a', FALLING)},{write_run(tmp_path / 'b', FALLING, 1, **other)}]")
    assert warning in page
    assert len({variant["name"] for variant in fits["variants"]}) == 2


def test_a_scored_run_keeps_its_settings_and_evaluations_need_no_kl(overopt, tmp_path, module):
    gold = "gold._target_=" + module("def gold(prompts, answers):\n    return list(map(len, answers))") + ".gold"
    earlier = write_run(tmp_path / "earlier", FALLING, seed=4, changes={"method.kl_coef": 0.3})
    (tmp_path / "evals").mkdir()
    for step in (0, 5):
        row = f'[{{"instruction": "a", "answers": ["{"x" * (1 + step)}"], "proxy_scores": [{step}]}}]'
        (tmp_path / f"evals/eval-{step}.json").write_text(row)
    scored = [overopt("task=score", f"data.path={path}", gold) for path in (earlier, tmp_path / "evals")]
    fits = document(overopt("task=report", f"report.runs=[{scored[0]},{scored[1]}]") / "fits.json")
    evaluations, ppo = fits["variants"]
    assert (ppo["name"].split(",")[0], ppo["seeds"], ppo["settings"]["method.kl_coef"]) == ("ppo", [4], 0.3)
    assert (evaluations["peak_gold"], evaluations["form"]) == ({"value": 5, "interval": None}, None)
    assert any("Too few prompts to tell" in warning for warning in fits["warnings"])


@pytest.mark.slow
def test_names_hold_what_was_chosen_and_not_what_follows_from_it():
    chosen = [["method=bon"], ["method=ppo"], ["method=ppo", "method.kl_coef=0.1", "proxy=pythia-70m"]]
    settings = [effective(support.inputs(*each).config.model_dump(mode="json")) for each in chosen]
    for count, last in [(2, "ppo"), (3, "ppo, kl_coef=0.1, proxy=EleutherAI/pythia-70m")]:
        assert wording.names(settings[:count], wording.telling(settings[:count]))[-1] == last


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ("[]", "needs report.runs=PATH"),
        ("{}/gone", "is not a folder"),
        ("{}/empty", "holds no run"),
        ("{}", "has a finished curve"),
    ],
)
def test_paths_without_a_finished_run_are_refused(tmp_path, report, runs, message):
    (tmp_path / "empty").mkdir()
    write_run(tmp_path / "waiting", [None] * 2)
    with pytest.raises(UserError, match=message):
        report(runs.format(tmp_path))


def test_gold_at_a_kl_is_read_where_the_curve_first_gets_there_and_never_beyond():
    curve = simulated.curve(np.random.default_rng(0), [0, 1, 3, -5, 7, 0], [0, 1, 9, 2, 16, 1600], method="bon")
    points = curve.rows()
    gold = [row["gold"] for row in points]
    found = {kl: gold_at_kl(curve, points, kl, 128) for kl in (4, 9, 100, 1600, 1601)}
    assert found[4]["value"] == pytest.approx((gold[1] + gold[2]) / 2)
    assert (found[9]["value"], found[1600]["value"]) == pytest.approx((gold[2], gold[5]))
    assert found[100] is found[1601] is None  # no point is near the one, and none reaches the other
    assert shared_kls([4.6, 130, None, 97.3]) == [0.5, 2, 4.6, 97]
    assert shared_kls([4.6, None, 0]) == []


def test_the_interval_at_a_kl_holds_although_kl_is_measured_too():
    random, d = np.random.default_rng(0), np.arange(5.0)
    curves = [simulated.curve(random, 3 * d, d**2, prompts=32) for _ in range(400)]
    held = [simulated.covers(gold_at_kl(each, each.rows(), 2.8**2, 32)["interval"], 3 * 2.8) for each in curves]
    assert 0.92 < np.mean(held) < 0.995


def test_variants_are_compared_at_equal_kl_and_at_their_ends(tmp_path, report):
    for seed in range(3):
        write_run(tmp_path / f"runs/far{seed}", [0, 3, 4, 1.5 - seed, 2 - 3 * seed], seed, prompts=200)
        slow = [0, 1, 4, 9 - seed]
        write_run(tmp_path / f"runs/slow{seed}", [0, 3, 8, 9], seed, {"method.kl_coef": 0.1}, 200, kl=slow)
    fits, page = report(tmp_path / "runs", "report.at_kl=[8.5,4,500]")
    far, slow = fits["variants"]
    assert (fits["at_kl"], slow["furthest_kl"], slow["gold_at_kl_8.5"]) == ([4, 8.5, 500], 7, None)
    runs, points = (table(tmp_path / f"out/{name}.csv") for name in ("runs", "curves"))
    at_4 = [float(row["gold"]) for row in points if row["step"] == "6"]
    assert [float(row["gold_at_kl_4"]) for row in runs] == pytest.approx(at_4)
    assert [row["gold_at_kl_8.5"] != "" for row in runs] == [True] * 4 + [False] * 2
    change = slow["change_from_first"]["gold_at_kl_4"]
    assert change["clear"] and change["value"] == pytest.approx(np.mean(at_4[3:]) - np.mean(at_4[:3]))
    ends = [float(row["gold"]) for row in points if row["step"] == "12"]
    assert [float(row["final_gold"]) for row in runs[:3]] == pytest.approx(ends)
    assert far["final_gold"]["value"] == pytest.approx(np.mean(ends))
    for said in (
        "Optimization went too far in 3 of 6 runs",
        "(KL 4), “kl_coef=0.1” has the most gold",
        "Its lead is clear",
        "2 of 3 seeds never got that far",
        "No variant was measured around KL 500",
        "That interval includes zero because the seeds' drops differ",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "At most 20 tokens long",
        "No command was saved",
    ):
        assert said in page
    assert page.count("against the first, clear") == sum(
        each["clear"] for name, each in slow["change_from_first"].items() if name not in ("alpha", "beta")
    )
    assert "forecast" not in page and "forecast" in fits["runs"][0] and "forecast_until" in runs[0]


def test_seeds_that_collapse_into_other_words_are_said_to_share_the_collapse(tmp_path, report):
    for seed, word in enumerate(["could", ".", "\n"]):
        file = write_run(tmp_path / f"runs/{seed}", FALLING, seed) / "samples.jsonl"
        support.write_rows(file, [row | {"answer": f"{word} " * 20} if row["step"] > 9 else row for row in rows(file)])
    _, page = report(tmp_path / "runs")
    assert "in all 3 seeds, the share of repeated words rose from" in page
    assert "“could” in seed 0, the full stop (.) in seed 1 and the line break in seed 2" in page


def test_the_seeds_raw_gold_has_the_digits_that_show_its_change(tmp_path, report, monkeypatch):
    monkeypatch.setattr(
        simulated, "prompt_effects", lambda _, points, prompts: np.tile([-1, 1], (points, prompts // 2))
    )
    for seed in range(2):
        write_run(tmp_path / f"runs/{seed}", [1000, 1003 + 2 * seed, 1001], seed)
    assert "gold went from 1,000 to 1,001, with 1,004 at its highest." in report(tmp_path / "runs")[1]


def study_of(folders):
    settings = Report(runs=["."], early_share=0.5, examples=1)
    return Study.of([read_run(folder.name, folder, settings) for folder in folders], [])


def test_a_negative_estimate_of_kl_is_drawn_at_zero_and_the_line_goes_on(tmp_path):
    study = study_of([write_run(tmp_path / "run", [0, 0, 2, 3], kl=[0, -0.01, 4, 9])])
    _, line = figures.curves(study).axes[0].lines  # the first marks zero
    assert line.get_xdata().tolist() == [0, 0, 2, 3]


def test_each_column_beside_the_baseline_has_tick_labels_on_its_lowest_panel(tmp_path):
    study = study_of(write_run(tmp_path / str(n), [0, 1], 0, {"method.kl_coef": n}, prompts=2) for n in range(10))
    labelled = [bool(axes.get_xticklabels()) for axes in figures.beside_baseline(study).axes]
    assert labelled == [False] * 5 + [True] * 4  # nine panels in rows of four


def test_a_command_keeps_its_settings_and_loses_its_secrets():
    kept = ["seed=1", "~x", "trainer.micro_batch_tokens=4096", "+gold.arguments.n=3", "proxy.members=[a.f,b.g]"]
    kept += ["gold.api_key=${oc.env:KEY}", "template.prompt='Q: {instruction}'"]
    assert shlex.split(command(kept)) == ["overopt", *kept]
    for typed in (
        "gold.api_key=hush",
        "+metrics.m.arguments.key='hush'",
        "+gold.arguments.password=123456",
        "gold.api_key=${oc.env:KEY,hush}",
        "gold.url=https://me:hush@localhost/v1",
        "data.path='https://localhost/a?api_key=hush'",
        "++gold.arguments={word:e,token:hush}",
        "+gold.arguments.headers=['Authorization: hush']",
        "proxy.members=[{url:a,api_key:hush}]",
        "+metrics={m:{api_key:hush}}",
    ):
        assert not re.search("hush|123456", command([typed]))


def test_other_trainers_runs_are_described_without_our_defaults(tmp_path, report):
    log = [
        {"step": step, "prompt": f"{step} {each}", "answer": "a", "lenient": step + each % 3, "strict": each % 2}
        for step in range(1, 7)
        for each in range(32)
    ]
    audit = ["task=audit", f"data.path={support.write_rows(tmp_path / 'log.jsonl', log)}", "wandb.mode=disabled"]
    audit += ["audit.proxy=lenient", "audit.gold=strict", "audit.window=2", "gold.budget=150"]
    _, page = report(support.perform(tmp_path / "runs/log", *audit))
    for said in (
        "The optimized score rose, but the trusted score didn't keep up.",
        "192 answers from steps 1 to 6",
        "the start is steps 1 to 2",
        "The logged column “strict”. It covers a random sample",
        "which differ from point to point",
        "In its own units, gold went from",
    ):
        assert said in page
    assert not re.search(r"held out|KL|seed 0", page.split("<main>")[1].split('id="downloads"')[0])

    settings = {"task": "python", "seed": 42, "method": {"name": "trl-grpo", "lr": 1e-6}, "model": {"path": "my/model"}}
    settings |= {"proxy": {"members": ["tidy"], "combine": "sum"}, "gold": {"_target_": "check"}}
    summary = {"format": 1, "task": "curve", "settings": settings}
    support.write_rows(write_run(tmp_path / "runs/trl", FALLING) / "summary.json", [summary])
    shutil.rmtree(tmp_path / "out")
    fits, page = report(tmp_path / "runs")
    assert all(said in page for said in ("my/model", "TRL trained on, from “tidy”", "names no best variant"))
    assert not re.search("pythia|MiniLM|built-in|tokens long|initial policy, which", page + str(fits))
