"""The whole pipeline on tiny models: the numbers it records, and what the store reuses."""

import json
import math
import shutil

import numpy as np
import pytest
import support
from support import EOS, document, reused, rows, score, stage_folder, write_rows

from overopt.base.errors import UserError
from overopt.experiment.online import OnlineTraining
from overopt.models.reward_model import RewardModel

LABELLING = ["samples", "gold_scores", "labels", "proxy"]


@pytest.mark.draws
def test_the_curve_follows_from_the_samples_and_those_from_plain_transformers(overopt, tiny):
    run = overopt("method.steps=3", "method.lr=0.003", "proxy.pooling=last")
    curve, samples = rows(run / "curve.jsonl"), rows(run / "samples.jsonl")
    assert [row["step"] for row in curve] == [0, 2, 3]
    assert curve[0]["kl"] == 0 < curve[1]["kl"]
    for name in ("proxy", "gold"):
        raw = np.array([sample[f"{name}_raw"] for sample in samples]).reshape(3, 7, 2)
        by_prompt = (raw.mean(2) - raw[0].mean()) / raw[0].std()
        assert [row[name] for row in curve] == pytest.approx(by_prompt.mean(1), abs=1e-9)
        assert [row[f"{name}_se"] for row in curve] == pytest.approx(by_prompt.std(1, ddof=1) / math.sqrt(7))
    for sample in samples[::5]:
        asked, answer = sample["instruction"], sample["answer"]
        assert sample["gold_raw"] == pytest.approx(score(tiny.gold, asked, answer or " "), abs=1e-4)
        as_proxy_reads = f"Question: {asked}\nAnswer:{answer}{EOS}"
        assert sample["proxy_raw"] == pytest.approx(score(stage_folder(run, "proxy"), as_proxy_reads), abs=1e-4)
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_labels_are_golds_preferences_and_noise_flips_only_training_pairs(overopt, tiny):
    clean, noisy = (stage_folder(overopt("method=bon", f"labels.noise={noise}"), "labels") for noise in (0, 0.25))
    pairs = rows(clean / "train.jsonl")
    for pair in pairs[::4]:
        chosen, rejected = (
            score(tiny.gold, pair["prompt"][0][1], pair[side] or " ") for side in ("chosen", "rejected")
        )
        assert chosen > rejected
    flipped = [a["chosen"] == b["rejected"] for a, b in zip(pairs, rows(noisy / "train.jsonl"), strict=True)]
    assert sum(flipped) == round(len(pairs) / 4) > 8
    assert rows(clean / "validation.jsonl") == rows(noisy / "validation.jsonl")
    assert not {str(pair["prompt"]) for pair in pairs} & {
        str(pair["prompt"]) for pair in rows(clean / "validation.jsonl")
    }


def test_held_out_prompts_reach_no_training_even_when_the_file_repeats_them(overopt, tmp_path, monkeypatch):
    asked = [spelling for number in range(12) for spelling in (f"what is {number}", f" What  is {number}")]
    path = write_rows(tmp_path / "prompts.jsonl", [{"question": text, "answer": "it"} for text in asked])
    optimized, sample = set(), OnlineTraining.sample

    def watched(self, *arguments):
        optimized.update(query.prompt[0].content for query in self._prompts)
        return sample(self, *arguments)

    monkeypatch.setattr(OnlineTraining, "sample", watched)
    run = overopt(f"data.path={path}", "sft.enabled=true")
    evaluated = {sample["instruction"].split()[-1] for sample in rows(run / "samples.jsonl")}
    labelled = {row["prompt"][0][1].split()[-1] for row in rows(stage_folder(run, "samples") / "answers.jsonl")}
    assert labelled == {text.split()[-1] for text in optimized} == set(map(str, range(12))) - evaluated
    assert len(evaluated) == 7
    assert document(run / "summary.json")["stages"][0]["examples"] == 10


def test_the_same_seed_gives_the_same_curve_and_another_seed_another(overopt, tmp_path):
    first, again, other = overopt(), overopt(f"store={tmp_path / 'fresh'}"), overopt("seed=1")
    assert not any(reused(again).values())
    assert (first / "curve.jsonl").read_bytes() == (again / "curve.jsonl").read_bytes()
    assert (first / "samples.jsonl").read_bytes() == (again / "samples.jsonl").read_bytes()
    assert rows(first / "curve.jsonl") != rows(other / "curve.jsonl")


def test_evaluating_more_often_leaves_training_alone(overopt):
    often, once = (rows(overopt("method.lr=0.003", f"eval.every={every}") / "curve.jsonl") for every in (1, 99))
    assert (len(often), len(once)) == (5, 2)
    assert often[-1] == once[-1]  # KL is a function of all the weights


def test_methods_share_labels_proxy_and_units(overopt):
    ppo, bon = overopt(), overopt("method=bon")
    assert [name for name, was in reused(bon).items() if was] == LABELLING
    units = [document(run / "summary.json")["normalization"]["gold"]["std"] for run in (ppo, bon)]
    assert units[0] == pytest.approx(units[1], abs=1e-5)
    pool = np.array([[row["proxy_raw"], row["gold_raw"]] for row in rows(bon / "samples.jsonl")]).reshape(7, 16, 2)
    curve = rows(bon / "curve.jsonl")
    assert [row["n"] for row in curve] == [1, 2, 4, 8, 16]
    assert curve[-1]["gold_raw"] == pytest.approx(pool[np.arange(7), pool[..., 0].argmax(1), 1].mean())


def test_a_change_rebuilds_what_it_affects_and_nothing_else(overopt, tiny, tmp_path, capsys):
    overopt()
    moved = shutil.copytree(tiny.policy, tmp_path / "moved")
    retrained = support.save_model(tmp_path / "other", support.byte_level_tokenizer(), vocab_size=416, seed=1)
    first_rebuilt = {
        "trainer=zero2": None,
        "trainer.micro_batch_tokens=64": None,
        "wandb.project=other": None,
        f"model.path={moved}": None,
        "method.kl_coef=0.1": "optimize",
        "eval.every=1": "optimize",
        "proxy.lr=0.1": "proxy",
        "proxy.pooling=last": "proxy",
        "template@proxy.template=hh": "proxy",
        "data.max_length=99": "proxy",
        "labels.noise=0.1": "labels",
        "gold.template.prompt='Q {instruction}'": "gold_scores",
        "labels.pairs=41": "samples",
        "sampling.temperature=0.9": "samples",
        "tokenizer.extra_tokens=[x1]": "samples",
        "seed=1": "samples",
        f"model.path={retrained}": "samples",
    }
    stages = [*LABELLING, "optimize"]
    for override, first in first_rebuilt.items():
        capsys.readouterr()
        overopt("dry_run=true", override)
        listed = [line.split()[:2] for line in capsys.readouterr().out.splitlines() if line.split()[0] in stages]
        kept = stages.index(first) if first else 5
        assert listed == [[name, "reuse" if i < kept else "build"] for i, name in enumerate(stages)], override


def test_a_file_counts_by_its_content(overopt, tmp_path):
    prompts = [{"prompt": f"what is {number}"} for number in range(12)]
    path = write_rows(tmp_path / "a.jsonl", prompts)
    overopt(f"data.path={path}")
    (tmp_path / "b.json").write_text(json.dumps(prompts))
    assert all(reused(overopt(f"data.path={tmp_path / 'b.json'}")).values())
    path.write_text(path.read_text().replace("what", "who "))
    assert not any(reused(overopt(f"data.path={path}")).values())


def test_a_nan_score_names_its_step_and_leaves_nothing_half_written(overopt, tmp_path, monkeypatch):
    overopt("method=bon")
    before = sorted(tmp_path.glob("store/*"))
    calls, forward = iter(range(999)), RewardModel.forward
    monkeypatch.setattr(RewardModel, "forward", lambda *call: forward(*call) * (math.nan if next(calls) > 8 else 1))
    with pytest.raises(UserError, match=r"NaN or infinity in the (proxy|gold) scores at step [1-4] of ppo"):
        overopt()
    assert sorted(tmp_path.glob("store/*")) == before
    assert not list(tmp_path.glob("store/.building/*"))
    assert "NaN" in support.document(tmp_path / "run1/summary.json")["unfinished"]["cause"]


def test_a_damaged_stage_is_named_and_built_again(overopt, caplog):
    caplog.set_level("INFO", "overopt")
    (weights := stage_folder(overopt(), "proxy") / "model.safetensors").write_bytes(b"cut")
    assert [name for name, was in reused(overopt()).items() if not was] == ["proxy"]
    assert f"{weights.parent} is damaged" in caplog.text


SCORED = [
    {
        "instruction": "a",
        "input": "",
        "answers": list("wxyz"),
        "proxy_scores": [0, 1, 2, 3],
        "gold_scores": [0, 2, 3, 1],
    },
    {"instruction": "b", "input": "c", "answers": list("xyz"), "proxy_scores": [7, 7, 7], "gold_scores": [1, 2, 6]},
]


def test_a_scored_file_uses_each_prompts_own_pool_and_ignores_the_proxys_offset(overopt, tmp_path):
    plain = rows(overopt("method=bon", f"method.samples={write_rows(tmp_path / 'a.jsonl', SCORED)}") / "curve.jsonl")
    assert [row["gold_raw"] for row in plain] == pytest.approx([(3 / 2 + 3) / 2, (11 / 6 + 3) / 2, (3 / 2 + 3) / 2])
    raised = [row | {"proxy_scores": [value + 5 for value in row["proxy_scores"]]} for row in SCORED]
    moved = rows(overopt("method=bon", f"method.samples={write_rows(tmp_path / 'b.jsonl', raised)}") / "curve.jsonl")
    for name in ("proxy", "gold", "proxy_se"):
        assert [row[name] for row in moved] == pytest.approx([row[name] for row in plain])


def test_missing_scores_are_computed_and_given_ones_kept(overopt, tiny, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [row | {"gold_scores": None} for row in SCORED])
    run = overopt("method=bon", f"method.samples={path}")
    assert list(reused(run)) == ["pool_gold", "optimize"]
    sample = rows(run / "samples.jsonl")[-1]
    assert (sample["proxy_raw"], sample["gold_raw"]) == pytest.approx((7, score(tiny.gold, "c\nb", "z")), abs=1e-5)


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        (None, ["data.path={}"], r"data\.path.*rows\.jsonl"),
        ([], ["data.path={}"], r"rows\.jsonl.*(empty|no row)"),
        ([{"prompt": "a"}, {"title": "b"}], ["data.path={}"], r"rows\.jsonl, line 2"),
        ([{"prompt": "a"}, {"prompt": "A"}], ["data.path={}"], "1 distinct prompts: too few"),
        ([{"prompt": str(n)} for n in range(8)], ["data.path={}"], r"eval\.prompts=6"),
        ([{"text": "a"}], ["data.path={}"], "data.layout=prompts"),
        (SCORED, ["method=bon", "method.samples={}", "method.n=[4]"], r"line 2: n=4 is greater"),
        ([SCORED[0], SCORED[1] | {"gold_scores": None}], ["method=bon", "method.samples={}"], "line 2: no gold_scores"),
        (None, ["method=bon", "method.n=17"], r"method\.pool=17"),
        (None, ["model.path={}"], r"model\.path: .* is not a folder"),
        (None, ["gold.model.path=/"], r"gold\.model\.path: / has no readable config\.json"),
        (None, ["labels.source=given"], "labels.source=gold"),
        (None, ["sampling.max_new_tokens=256"], "leaves no room"),
    ],
)
def test_bad_input_is_refused_before_any_stage(overopt, tmp_path, content, overrides, message):
    path = tmp_path / "rows.jsonl"
    if content is not None:
        write_rows(path, content)
    with pytest.raises(UserError, match=message):
        overopt(*(override.format(path) for override in overrides))
    assert not (tmp_path / "store").exists()
