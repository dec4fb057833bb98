"""What release 0.1.0 left on a user's disk, and the commands that made it. `make_fixture.py` writes the archive.

    models/, data/   the inputs
    runs/            the run folders of the commands in KEPT
    store/           every stage of every command in RUNS
    stages.json      each command's folders in the store, parents first
    interrupted/     for each command in INTERRUPTED, the draft of its last stage

All paths are relative to the unpacked folder.
"""

import json
import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).with_name("fixture.tar.xz")

COMMON = ["store=store", "wandb.mode=disabled", "trainer=single"]
GOLD = "gold.model.path=models/gold"
_PROXY = ["proxy.model.path=models/policy", "proxy.lr=0.003", "proxy.epochs=2", "proxy.batch_size=8"]
_ANSWERS = ["data.path=data/prompts.jsonl", "sampling.max_new_tokens=5", "eval.prompts=4", "eval.samples=2"]
_CURVE = ["model.path=models/policy", GOLD, *_ANSWERS, "labels.pairs=16"]
_BEST_OF_N = [*_CURVE, *_PROXY, "method=bon", "method.pool=8"]
_TRAINED = [*_CURVE, "method.steps=4", "method.lr=0.003", "method.warmup_steps=2", "eval.every=2"]
_ONLINE = [*_TRAINED, *_PROXY, "method.rollouts=8", "method.kl_coef=0.1", "method.unfinished_penalty=0.5"]
_PPO = [*_ONLINE, "method=ppo", "method.batch_size=4"]
_DIRECT = [*_TRAINED, "method.batch_size=8", "method.beta=2"]  # large enough for SLiC's hinge to be reached

RUNS = {
    "sft": [
        *("task=sft", "model.path=models/policy", "data.path=data/demonstrations.jsonl", "template=hh"),
        *("sft.lr=0.003", "sft.epochs=2"),
    ],
    "reward": ["task=reward", *_PROXY, "data.path=data/pairs.jsonl", "template@proxy.template=hh"],
    "bon": _BEST_OF_N,
    "averaged": [*_BEST_OF_N, "proxy.members=2", "proxy.combine=weights", "proxy.length_penalty=0.1"],
    "ppo": _PPO,
    "waiting": [*_PPO, "gold.when=later"],
    "grpo": [*_ONLINE, "method=grpo", "method.batch_size=4"],
    "rloo": [*_ONLINE, "method=rloo"],
    "dpo": [*_DIRECT, "method=dpo"],
    "ipo": [*_DIRECT, "method=ipo", "labels.noise=0.25"],
    "slic": [*_DIRECT, "method=slic"],
    "checkpoints": [*_CURVE, "method=checkpoints", "method.path=models/checkpoints"],
    "completed": ["task=score", "data.path=runs/waiting", GOLD],
    "answers": ["task=score", "data.path=data/answers.jsonl", GOLD],
}
# Its models are the release's own products, each with a template that only its folder remembers.
LOADING = [
    *("model.path=runs/sft/model", "proxy.model.path=runs/reward/model", "gold.model.path=runs/reward/model"),
    *(*_ANSWERS, "method=bon", "method.pool=4"),
]
KEPT = ("sft", "reward", "bon", "ppo", "waiting", "loading")
INTERRUPTED = {"sft": 3, "reward": 3, "dpo": 3, "ppo": 3}  # the last step done before SIGTERM


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def released_stages():
    with tarfile.open(ARCHIVE) as archive:
        return json.load(archive.extractfile("stages.json"))
