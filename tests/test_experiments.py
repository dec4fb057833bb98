"""Named settings whose models are too large to run here, and dry runs that lack them."""

import pytest
import support
from support import write_rows

from overopt import cli
from overopt.runs.dry_run import outline


@pytest.mark.slow
def test_coste_lists_its_stages_without_a_download(tmp_path):
    done = support.command(tmp_path, "experiment=coste", "dry_run=true", HF_HOME=str(tmp_path / "hub"))
    listed = [line.split()[0] for line in done.stdout.splitlines() if line.endswith(" build")]
    assert listed == [
        "samples",
        "gold_scores",
        "labels",
        "proxy",
        *(f"proxy_{n}" for n in range(2, 6)),
        "optimize",
        "gold",
    ]
    assert not [path for path in (tmp_path / "hub").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["method=bon", "proxy.members=2", "gold.when=later"],
        ["method=bon", "proxy.members=2", "proxy.combine=weights"],
        ["method=dpo", "gold.when=after"],
        ["method=grpo", "proxy._target_=overopt.rewards.exact_match", "sft.enabled=true"],
        ["task=sft"],
        ["task=reward", "labels.source=gold"],
    ],
    ids=" ".join,
)
def test_the_outline_names_the_stages_of_the_real_plan(overopt, tiny, tmp_path, capsys, overrides):
    path = write_rows(tmp_path / "a.jsonl", [{"question": str(number), "answer": "it"} for number in range(12)])
    overopt("dry_run=true", f"data.path={path}", *overrides)
    planned = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.split()[1] == "build"]
    assert sorted(outline(cli.typed(support.compose(*tiny.overrides, *overrides)))) == sorted(planned)


@pytest.mark.slow
@pytest.mark.parametrize(("choice", "path"), [([], "my/policy"), (["proxy=pythia-70m"], "EleutherAI/pythia-70m")])
def test_the_chat_experiments_proxy_starts_from_the_policy_unless_another_is_chosen(choice, path):
    assert support.inputs("experiment=chat", "model.path=my/policy", *choice).config.proxy.model.path == path
