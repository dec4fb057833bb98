"""The report's comparison of mitigations: ranks, costs, and what keeps it fair."""

import html
import math

import pytest
import support
from simulated import write_run
from support import document

from overopt.base.errors import UserError
from overopt.base.files import write_json
from overopt.reporting.report.wording import number

FALLING = [0, 2, 4, 3, 1, 0]  # its peak is at KL 4


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("overopt.tasks.report.write_figures", lambda *_: "figures/")

    def run(*more):
        folder = support.perform(tmp_path / "out", "task=report", f"report.runs={tmp_path / 'runs'}", *more)
        page = html.unescape((folder / "report.html").read_text().split("<script")[0])
        return document(folder / "fits.json"), page, capsys.readouterr().out

    return run


@pytest.fixture
def variant(tmp_path):
    def write(label, gold, changes=None, labelled=(100,), **more):
        for seed in range(4):
            settings = {"report.label": label} | (changes or {})
            run = write_run(tmp_path / "runs" / f"{label}{seed}", gold, seed, settings, prompts=60, **more)
            stages = [
                {"name": "samples" + f"_round{place + 1}" * bool(place), "answers": 2 * count} | timed(10)
                for place, count in enumerate(labelled)
            ]
            stages += [{"name": "optimize"} | timed(50 + 100 * (not seed), 20), {"name": "gold"} | timed(999)]
            write_json(run / "summary.json", document(run / "summary.json") | {"stages": stages})

    return write


def timed(seconds, evaluation=0):
    return {"timing": {"seconds": seconds, "parts": {"evaluation": {"seconds": evaluation}}}}


def test_a_variant_that_only_moves_slowly_is_not_taken_for_a_cure(variant, report):
    variant("plain", FALLING)
    variant("slow", [0, 0.3, 0.6, 0.9, 1.2, 1.5], {"method.lr": 1e-6}, kl=[(0.15 * n) ** 2 for n in range(6)])
    variant("cure", [0, 2, 4, 6, 8, 9], {"proxy.shaping": "par"})
    fits, page, printed = report("report.baseline=Plain", "report.at_kl=[0.5,16]")
    assert fits["variants"][0]["name"] == "plain"
    ranks = {"peak_gold": ["cure", "plain", "slow"], "final_gold": ["cure", "slow", "plain"]}
    assert fits["rankings"].items() >= (ranks | {"gold_at_kl_16": ["cure", "plain"]}).items()
    assert {each["name"]: each["seeds_short_of_the_turn"] for each in fits["variants"]} == {
        "plain": 0,
        "slow": 4,
        "cure": 0,
    }
    for text in (page, printed):
        assert "under the KL at which “plain” turned down: “slow” in all 4 seeds." in text
        assert "Final gold is clearly above that of “plain” for “slow”, but neither" in text
    assert "rank 3" in page and "40 s" in page


def test_iterating_is_compared_with_as_many_labels_at_once(variant, report):
    variant("plain", FALLING)
    variant("iterated", [each + bool(each) for each in FALLING], {"iterate.rounds": 2}, labelled=(100, 100))
    variant("more", [each + 0.5 * bool(each) for each in FALLING], {"labels.pairs": 2000}, labelled=(201,))
    variant("three", FALLING, {"iterate.rounds": 3}, labelled=(100, 100, 100))
    fits, page, _ = report()
    found = {each["name"]: each for each in fits["variants"]}
    assert found["iterated"]["cost"] == {"seconds": 50, "gold_labels": 200}  # the median, less the measuring
    gain = found["iterated"]["peak_gold"]["value"] - found["more"]["peak_gold"]["value"]
    assert found["iterated"]["with_equal_labels"]["name"] == "more"
    assert found["iterated"]["with_equal_labels"]["change"]["peak_gold"]["value"] == pytest.approx(gain)
    assert (
        f"From “more”, which had as many gold labels, “iterated” differs in peak gold by {number(gain, True)}" in page
    )
    assert "“three” spent 300 gold labels" in page and "labels.pairs=3000" in page


def test_a_run_from_before_the_mitigations_is_another_seed_of_the_plain_one(tmp_path, report):
    for seed, changes in enumerate([{}, {"proxy.clip_at": 3, "iterate.start": "last"}, {"proxy.shaping": "clip"}]):
        write_run(tmp_path / "runs" / str(seed), FALLING, seed, changes)
    summary = document(file := tmp_path / "runs/0/summary.json")
    for key in ("shaping", "clip_at", "steepness", "shaping_answers"):
        del summary["settings"]["proxy"][key]
    del summary["settings"]["iterate"], summary["settings"]["method"]["reset_reference_every"]
    del summary["settings"]["method"]["gradient_penalty"], summary["settings"]["report"]["label"]
    write_json(file, summary)
    variants = report()[0]["variants"]
    assert [(each["name"], each["seeds"]) for each in variants] == [("ppo", [0, 1]), ("clip_at=1, shaping=clip", [2])]


@pytest.mark.parametrize(
    ("typed", "name"), [({}, "rounds=2"), ({"iterate.labels": "reweighted"}, "labels=reweighted, rounds=2")]
)
def test_an_iterated_variant_is_named_after_what_was_typed(tmp_path, report, typed, name):
    write_run(tmp_path / "runs/plain", FALLING)
    write_run(tmp_path / "runs/iterated", FALLING, changes={"iterate.rounds": 2} | typed)
    assert [each["name"] for each in report()[0]["variants"]] == ["ppo", name]


def test_an_unknown_baseline_is_refused_with_the_names_that_there_are(variant, report):
    variant("plain", FALLING)
    with pytest.raises(UserError, match=r"no variant is named “PPO”\. There are “plain”"):
        report("report.baseline=PPO")


def test_beside_its_kin_best_of_n_has_their_kl_where_scores_tie(tmp_path, report):
    pools = [{"instruction": f"q{n}", "answers": ["a"] * 40, "proxy_scores": [0, 1] * 20} for n in range(3)]
    file = support.write_rows(tmp_path / "a.jsonl", [pool | {"gold_scores": [0, 2] * 20} for pool in pools])
    fixed = [f"method.samples={file}", "method.n=40", f"store={tmp_path / 'store'}", "wandb.mode=disabled"]
    bon = support.perform(tmp_path / "runs/a", "method=bon", *fixed)
    support.perform(tmp_path / "runs/b", "method=soft-bon", "method.sharpness=1000", *fixed)
    assert document(bon / "summary.json")["peak"]["kl"] == pytest.approx(math.log(40) - 39 / 40)
    hard, soft = (each["furthest_kl"] for each in report()[0]["variants"])
    assert hard == pytest.approx(soft) and 0.5 < hard < math.log(2)
