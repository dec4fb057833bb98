"""Tiny models, and ways to run the product, shared by the tests."""

import hashlib
import itertools
import json
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import hydra
import pytest
import torch
import transformers
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from overopt import cli
from overopt.config import Run
from overopt.data.splits import QUESTIONS
from overopt.stages.answers import load_scorer
from overopt.stages.inputs import Inputs
from overopt.store.stage import Stage

ROOT = Path(__file__).parents[1]
EOS = "<|endoftext|>"
CORPUS = [*Path(QUESTIONS).read_text().splitlines(), *["Question: Answer: yes no Context:"] * 99]


def public_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public file {name} is not in ../shared/data")
    return path


def compose_afresh(*overrides):
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        return hydra.compose("config", list(overrides))


def compose(*overrides):
    """Hydra needs a third of a second to merge the files, so that is done once for each choice of entries."""
    choices, values = [], []
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        if override.is_sweep_override() or override.is_hydra_override():
            return compose_afresh(*overrides)
        is_choice = (cli.CONF / override.key_or_group).is_dir() and not isinstance(override.value(), dict)
        (choices if is_choice else values).append(override)
    composed = pickle.loads(_merged(*(choice.input_line for choice in choices)))
    ConfigLoaderImpl._apply_overrides_to_config(values, composed)
    return composed


@cache
def _merged(*choices):
    return pickle.dumps(compose_afresh(*choices))


def inputs(*overrides):
    return Inputs(cli.typed(compose(*overrides)), Run(Path()))


def scorer(role):
    return load_scorer(role, inputs("trainer=single").config.trainer)


class MadeUp(Stage):
    """A stage that calls `body` with its job and its description."""

    needs_models = False

    def __init__(self, name, body, **description):
        self.name, self.body, self.description = name, body, description

    def build(self, job):
        return self.body(job, **self.description)

    def product(self, folder):
        return folder


def perform(folder, *overrides):
    """A task in this process."""
    folder.mkdir(parents=True)
    cli.perform(compose(*overrides), folder, overrides)
    return folder


def runner(tiny, folder):
    """A function that runs a task on the tiny models, with a store in this folder, and returns its run folder."""
    fixed = [*tiny.overrides, f"store={folder / 'store'}", "wandb.mode=disabled", "trainer=single"]
    numbers = itertools.count()
    return lambda *overrides: perform(folder / f"run{next(numbers)}", *fixed, *overrides)


def environment(**more):
    """Never the developer's own W&B account."""
    return os.environ | {"WANDB_MODE": "offline"} | more


def command(cwd, *arguments, check=True, python=(), **more):
    done = subprocess.run(
        [sys.executable, *python, "-m", "overopt", *arguments],
        cwd=cwd,
        env=environment(**more),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def document(path):
    return json.loads(Path(path).read_text())


def write_rows(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def reused(folder):
    return {stage["name"]: stage["reused"] for stage in document(folder / "summary.json")["stages"]}


def stage_folder(run, name):
    (key,) = [stage["key"] for stage in document(run / "summary.json")["stages"] if stage["name"] == name]
    return run.parent / "store" / f"{name}-{key}"


@torch.no_grad()
def score(folder, *text):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    return float(model(**transformers.AutoTokenizer.from_pretrained(folder)(*text, return_tensors="pt")).logits)


def weights(folder):
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


def dtypes(folder):
    return {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}


def wandb_records(folder):
    """The one offline run in a run folder, as the program behind `wandb leet inspect` reads it back."""
    from wandb.util import get_core_path

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    reader = [get_core_path(), "leet", "inspect", "--no-observability", "--json", "--run-file", file, file.parents[1]]
    output = subprocess.run(reader, capture_output=True, text=True, check=True, env=environment()).stdout
    return [json.loads(line) for line in output.splitlines()]


def byte_level_tokenizer(size=400, adds_bos=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = [EOS, "<s>"] if adds_bos else [EOS]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=specials, initial_alphabet=alphabet)
    backend.train_from_iterator(CORPUS, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, bos_token=specials[-1])


def word_tokenizer(words):
    """One token per word, after EOS and an unknown token."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate([EOS, "?", *words])}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS)


def wordpiece_tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *"?.,:", *(f"##{letter}" for letter in letters)]
    backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor, backend.decoder = (
        processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
        decoders.WordPiece(),
    )
    names = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token"), pieces, strict=False))
    fields = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=fields, **names)


def save_model(folder, tokenizer, kind="gpt_neox", head="CausalLM", seed=0, dtype=torch.float32, **options):
    """A random model whose weights are large enough for its outputs to depend on the text."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "initializer_range": 0.3}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | options)
    torch.manual_seed(seed)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
