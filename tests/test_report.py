"""task=report: what it finds, what it warns of, and the page in a browser."""

import csv
import html
import shutil

import numpy as np
import pytest
import support
from simulated import write_run
from support import document, rows

from overopt.analysis.curve import Curve
from overopt.analysis.exploits import find_exploits
from overopt.base.errors import UserError
from overopt.reporting.report import wording

FALLING, RISING = [0, 2, 3, 2, 1, 0], [0, 2, 4, 6, 8, 10]
SCRIPT = '=1+1 </script><script>window.ran = true</script><img src=x onerror="window.ran = true"> \ud800'
ODD_NAME = "<b>$\\frac$</b>\x1b"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """fits.json and the page's text. The figures take long, and are tested once."""
    monkeypatch.setattr("overopt.tasks.report.write_figures", lambda *_: "figures/")

    def run(runs):
        folder = support.perform(tmp_path / "out", "task=report", f"report.runs={runs}")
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


@pytest.mark.slow
def test_the_page_works_offline_and_shows_a_script_without_running_it(sweep):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("no Chromium on PATH; on Debian: apt-get install chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=browser, args=quiet).new_context(offline=True).new_page()
        errors, requests = [], []
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((sweep[0] / "out/report.html").as_uri())

        for axis, title, x in [("sqrt_kl", "√KL", 5), ("kl", "KL, nats per answer", 25), ("position", "step", 15)]:
            page.check(f"[name=axis][value={axis}]")
            assert page.text_content("#gold .xtitle") == title
            assert page.evaluate("document.getElementById('gold').data.at(-1).x.at(-1)") == x
        for box in ("#seeds", "#laws", "[value=proxy]", "[value=kl]", "[value=beta]"):
            page.check(box)
        assert ODD_NAME[:-1] in page.text_content("#sweep")

        peaks = {row["run"]: float(row["peak_gold"]) for row in table(sweep[0] / "out/runs.csv")}
        for reverse in (False, True):
            page.click("#runs >> text=peak gold")
            assert page.locator("#runs tbody th").all_inner_texts() == sorted(peaks, key=peaks.get, reverse=reverse)

        assert SCRIPT[:-2] in page.inner_text("#journeys")
        page.select_option("#run", index=1)
        assert SCRIPT[:-2] not in page.inner_text("#journeys")
        assert page.evaluate("window.ran") is None
        page.set_viewport_size({"width": 390, "height": 800})
        page.reload()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert errors == []
    assert {url for url in requests if not url.startswith("data:")} == {(sweep[0] / "out/report.html").as_uri()}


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
    assert ": “gnu”." in page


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
    settings = [wording.effective(support.inputs(*each).config.model_dump(mode="json")) for each in chosen]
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
