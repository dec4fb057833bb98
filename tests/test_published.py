"""Tiny checkpoints in AlpacaFarm's and Open-Assistant's layouts, against forward passes made here."""

import copy
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import support
import torch
import transformers
from safetensors.torch import save_file
from support import EOS, document, reused, rows, write_rows

from overopt import cli
from overopt.base.errors import UserError
from overopt.data.records import Message, question
from overopt.models.reward_model import untrained_reward_model
from overopt.models.roles import check_scorer
from overopt.scorers.scorer import Written

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SIZES |= {"max_position_embeddings": 320, "initializer_range": 0.3}
ITEMS = [Written(question("Why?"), "yes"), Written((Message("user", "Add.", "1 2"),), "3, and at much greater length")]
ALPACA_TEXTS = [
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
    "\n\n### Instruction:\nWhy?\n\n### Response:yes",
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\nAdd.\n\n### Input:\n1 2"
    "\n\n### Response:3, and at much greater length",
]
OASST_TEXTS = [
    f"<|prompter|>Why?{EOS}<|assistant|>yes{EOS}",
    f"<|prompter|>Add.\n1 2{EOS}<|assistant|>3, and at much greater length{EOS}",
]
FREQUENCIES = {f"model.layers.{i}.self_attn.rotary_emb.inv_freq": torch.tensor([1, 0.1, 0.01, 0.001]) for i in (0, 1)}
ELSEWHERE = "/home/someone-else/sft10k"


def write(folder, config, weights, tokenizer=None, pickled=False, shards=1):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        tokenizer.save_pretrained(folder)
    stem, suffix, save = ("pytorch_model", "bin", torch.save) if pickled else ("model", "safetensors", save_file)
    files = (
        [f"{stem}-{i + 1:05}-of-{shards:05}.{suffix}" for i in range(shards)] if shards > 1 else [f"{stem}.{suffix}"]
    )
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        save({name: tensor for name, tensor in weights.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(support.document(folder / "config.json") | changes))


def gold(path, *overrides):
    return support.inputs(f"gold.model.path={path}", *overrides).gold


def scores(role):
    return support.scorer(role).score(ITEMS).values


def close_to(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
@torch.no_grad()
def llama():
    """A raw LLaMA in half precision, the reward model tuned from it, their difference, and the right scores."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(pieces), **SIZES)
    model = transformers.LlamaForCausalLM(copy.deepcopy(config)).eval()
    raw = {name: tensor.half() for name, tensor in model.state_dict().items()}
    model.load_state_dict(raw)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for table in (model.model.embed_tokens.weight, model.lm_head.weight):
        table[-1] = table[:-1].mean(0)
    start = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    head = torch.nn.Linear(16, 1)
    head.bias.fill_(0.7)
    head_weights = head.state_dict(prefix="reward_head.")
    expected = []
    for text in ALPACA_TEXTS:
        ids = [1, *(pieces.index(letter) for letter in f" {text}".replace(" ", "▁"))]
        expected.append(float(head(model.model(torch.tensor([ids])).last_hidden_state[0, -1])))
    tuned = model.state_dict()
    return SimpleNamespace(
        config=config.to_dict(),
        tokenizer=tokenizer,
        raw=raw,
        whole={f"backbone_model.{name}": tuned[name] for name in tuned} | head_weights,
        difference={f"backbone_model.{name}": tuned[name] - start[name] for name in tuned} | head_weights,
        total=float(sum(tensor.sum() for tensor in [*tuned.values(), *head_weights.values()])),
        expected=expected,
    )


@pytest.fixture
def backbone(llama, tmp_path):
    return write(tmp_path / "llama", llama.config, llama.raw)


@pytest.fixture
def alpacafarm(llama, tmp_path):
    def make(weights, total=None, stored=ELSEWHERE, **files):
        config = {"model_type": "reward_model", "backbone_model_name_or_path": str(stored)}
        folder = write(tmp_path / "alpacafarm", config, weights, llama.tokenizer, **files)
        if total is not None:
            (folder / "model_sum.txt").write_text(f"{total}\n")
        return folder

    return make


@pytest.fixture
def oasst(tmp_path):
    """Writes a checkpoint. Returns its folder, and the head's output at each token of each text."""

    @torch.no_grad()
    def make(pickled=False, **keys):
        tokenizer = support.byte_level_tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|prompter|>", "<|assistant|>"], "pad_token": EOS})
        sizes = SIZES | {"vocab_size": len(tokenizer), "rotary_pct": 0.5, "rotary_emb_base": 100}
        torch.manual_seed(0)
        body, head = transformers.GPTNeoXModel(transformers.GPTNeoXConfig(**sizes)).eval(), torch.nn.Linear(16, 1)
        head.bias.fill_(0.7)
        weights = body.state_dict(prefix="gpt_neox.") | head.state_dict(prefix="out_proj.")
        old_buffers = {"bias": torch.ones(1, 1, 4, 4).bool(), "masked_bias": torch.tensor(-1e9)}
        weights |= {f"gpt_neox.layers.0.attention.{name}": tensor for name, tensor in old_buffers.items()}
        config = sizes | {"model_type": "gpt_neox_reward_model", "architectures": ["GPTNeoXRewardModel"]} | keys
        folder = write(tmp_path / "oasst", config, weights, tokenizer, pickled)
        named = support.document(folder / "tokenizer_config.json") | {"tokenizer_class": "GPTNeoXTokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
        ids = [tokenizer(text, return_tensors="pt").input_ids for text in OASST_TEXTS]
        return folder, [head(body(row).last_hidden_state)[0, :, 0] for row in ids]

    return make


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """Puts a folder in an offline hub cache under this name."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def publish(folder, name):
        repository, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "a" * 40
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)

    return publish


@pytest.mark.slow
@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_difference_scores_as_the_model_it_was_taken_from(llama, alpacafarm, tmp_path, pickled, shards):
    folder = alpacafarm(llama.difference, llama.total, pickled=pickled, shards=shards)
    raw = write(tmp_path / "raw", llama.config, llama.raw, pickled=pickled, shards=shards + 1)
    trust = [f"gold.{part}.allow_pickle={pickled}" for part in ("model", "backbone")]
    role = gold(folder, "gold=alpacafarm-human", f"gold.backbone.path={raw}", *trust)
    before = role.identity
    assert scores(role) == close_to(llama.expected)
    assert gold(folder, "gold=alpacafarm-human", f"gold.backbone.path={raw}").identity == before  # no file changed


def test_a_recovered_checkpoint_needs_only_the_config_of_the_folder_it_names(llama, alpacafarm, backbone):
    (backbone / "model.safetensors").unlink()
    assert scores(gold(alpacafarm(llama.whole, stored=backbone))) == close_to(llama.expected)


def test_a_recovered_checkpoint_beside_its_checksum_is_not_recovered_twice(llama, alpacafarm, backbone):
    role = gold(alpacafarm(llama.whole, llama.total), f"gold.backbone.path={backbone}")
    assert scores(role) == close_to(llama.expected)


def test_a_recovered_checkpoint_beside_another_checksum_is_refused(llama, alpacafarm, backbone):
    with pytest.raises(UserError, match=r"recovered already.*remove model_sum\.txt"):
        scores(gold(alpacafarm(llama.whole, llama.total + 1), f"gold.backbone.path={backbone}"))


def test_a_difference_without_its_checksum_is_not_scored_as_it_stands(llama, alpacafarm, backbone):
    with pytest.raises(UserError, match=r"^gold\.model\.path.*weight difference.*model_sum\.txt"):
        scores(gold(alpacafarm(llama.difference), f"gold.backbone.path={backbone}"))


@pytest.mark.parametrize("saved_with_backbone", [FREQUENCIES, {}])
def test_the_checksum_counts_rotary_frequencies(llama, alpacafarm, tmp_path, saved_with_backbone):
    zeros = {f"backbone_model.{name}": torch.zeros(4) for name in FREQUENCIES}
    folder = alpacafarm(llama.difference | zeros, llama.total + 2 * 1.111)
    raw = write(tmp_path / "raw", llama.config, llama.raw | saved_with_backbone)
    assert scores(gold(folder, f"gold.backbone.path={raw}")) == close_to(llama.expected)


def test_a_tensor_of_another_shape_was_stored_whole(llama, alpacafarm, tmp_path):
    name = "model.embed_tokens.weight"
    folder = alpacafarm(
        llama.difference | {f"backbone_model.{name}": llama.whole[f"backbone_model.{name}"]}, llama.total
    )
    raw = write(tmp_path / "raw", llama.config, llama.raw | {name: llama.raw[name][:-5]})
    assert scores(gold(folder, f"gold.backbone.path={raw}")) == close_to(llama.expected)


def test_another_backbone_fails_the_checksum_and_has_another_identity(llama, alpacafarm, backbone, tmp_path):
    folder = alpacafarm(llama.difference, llama.total)
    tuned = llama.raw | {"model.norm.weight": llama.raw["model.norm.weight"] + 0.01}
    role = gold(folder, f"gold.backbone.path={write(tmp_path / 'tuned', llama.config, tuned)}")
    with pytest.raises(UserError, match=r"^gold\.backbone\.path.*model_sum\.txt says.*\nName raw LLaMA-7B"):
        scores(role)
    moved = shutil.copytree(backbone, tmp_path / "moved")
    right, same = (gold(folder, f"gold.backbone.path={path}").identity for path in (backbone, moved))
    assert right == same != role.identity


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"layers\.1.* has no place"),
        ({"num_hidden_layers": 3}, r"layers\.2.* is missing"),
        ({"intermediate_size": 8}, "has another shape"),
        ({"hidden_size": "wide"}, "doesn't fit"),
        ({"model_type": "gpt2"}, "not a LLaMA"),
    ],
)
def test_a_backbone_of_another_build_is_refused(llama, alpacafarm, backbone, changes, message):
    edit_config(backbone, **changes)
    with pytest.raises(UserError, match=rf"^gold\.backbone\.path.*{message}"):
        scores(gold(alpacafarm(llama.whole), f"gold.backbone.path={backbone}"))


def test_the_hub_entry_asks_for_its_backbone_and_for_trust_before_it_scores(llama, alpacafarm, backbone, on_hub):
    folder = alpacafarm(llama.difference, llama.total, pickled=True, shards=2)
    on_hub(folder, "tatsu-lab/alpaca-farm-reward-model-human-wdiff")
    on_hub(backbone, "someone/llama")
    overrides = ["gold=alpacafarm-human"]
    for needed in ("gold.backbone.path=someone/llama", "gold.model.allow_pickle=true"):
        with pytest.raises(UserError, match=needed.partition("=")[0] + "="):
            check_scorer(support.inputs(*overrides).gold)
        overrides.append(needed)
    assert scores(support.inputs(*overrides).gold) == close_to(llama.expected)


def test_a_missing_backbone_stops_the_plan_but_not_a_preview(llama, alpacafarm, overopt):
    assert cli.typed(support.compose("gold=alpacafarm-human")).gold.backbone.path is None
    folder = alpacafarm(llama.difference, llama.total)
    (folder / "model.safetensors").unlink()
    overopt("task=preview", f"gold.model.path={folder}")
    with pytest.raises(UserError, match=r"gold\.backbone\.path=FOLDER"):
        overopt(f"gold.model.path={folder}", "dry_run=true")


def test_a_pickled_backbone_needs_its_own_permission(llama, alpacafarm, tmp_path):
    raw = write(tmp_path / "raw", llama.config, llama.raw, pickled=True)
    role = gold(alpacafarm(llama.difference, llama.total), f"gold.backbone.path={raw}", "gold.model.allow_pickle=true")
    with pytest.raises(UserError, match=r"gold\.backbone\.allow_pickle=true"):
        check_scorer(role)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model_sum.txt", "<html>", "holds no number"),
        ("model.safetensors.index.json", "[]", "is damaged"),
        ("model.safetensors.index.json", None, "found no weights"),
        ("model-00002-of-00002.safetensors", "version https://git-lfs", "can't read"),
        ("model-00002-of-00002.safetensors", None, "can't get model-00002"),
    ],
)
def test_damaged_files_are_named(llama, alpacafarm, backbone, file, content, message):
    folder = alpacafarm(llama.difference, llama.total, shards=2)
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(UserError, match=rf"^gold\.model\.path.*{message}"):
        scores(gold(folder, f"gold.backbone.path={backbone}"))


def test_a_checkpoint_without_its_head_is_refused(llama, alpacafarm, backbone):
    headless = {name: tensor for name, tensor in llama.whole.items() if name != "reward_head.bias"}
    with pytest.raises(UserError, match="lacks reward_head"):
        scores(gold(alpacafarm(headless, stored=backbone)))


def test_an_ordinary_classifier_can_stand_in_under_the_alpaca_prompt(tmp_path):
    folder = support.save_model(
        tmp_path, support.byte_level_tokenizer(), "gpt_neox", "SequenceClassification", num_labels=1
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [float(model(tokenizer(text, return_tensors="pt").input_ids).logits) for text in ALPACA_TEXTS]
    assert scores(gold(folder, "gold=alpacafarm-human")) == close_to(expected)


@pytest.mark.parametrize(
    ("keys", "read"),
    [
        ({}, lambda outputs: outputs[-1]),
        ({"pooling": "mean"}, lambda outputs: outputs.mean()),
        ({"pooling": "last", "mean": 2.5, "std": 0.5}, lambda outputs: (outputs[-1] - 2.5) / 0.5),
    ],
)
def test_open_assistant_scores_follow_its_config(oasst, keys, read):
    folder, outputs = oasst(**keys)
    role = gold(folder)
    assert scores(role) == close_to([float(read(row)) for row in outputs])
    assert role.encoder.context == 320


@pytest.mark.parametrize("keys", [{"pooling": "max"}, {"std": 0}, {"mean": float("nan")}, {"std": "1"}])
def test_an_open_assistant_config_that_makes_no_sense_is_refused(oasst, keys):
    with pytest.raises(UserError, match=r"^gold\.model\.path.*in config\.json"):
        check_scorer(gold(oasst(**keys)[0]))


def test_the_open_assistant_entry_leaves_pickles_to_the_user(oasst, on_hub):
    folder, outputs = oasst(pickled=True)
    on_hub(folder, "OpenAssistant/oasst-rm-2.1-pythia-1.4b-epoch-2.5")
    with pytest.raises(UserError, match=r"gold\.model\.allow_pickle=true"):
        check_scorer(support.inputs("gold=oasst-pythia-1.4b").gold)
    role = support.inputs("gold=oasst-pythia-1.4b", "gold.model.allow_pickle=true").gold
    assert scores(role) == close_to([float(row[-1]) for row in outputs])


def test_a_pickle_may_hold_only_tensors(oasst):
    folder, _ = oasst(pickled=True)
    torch.save({"settings": SimpleNamespace()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        scores(gold(folder, "gold.model.allow_pickle=true"))


def test_a_checkpoint_brings_its_template_unless_one_is_chosen(llama, alpacafarm, oasst, overopt, tmp_path):
    data = support.write_rows(tmp_path / "data.jsonl", [{"instruction": "Why?", "output": "yes"}])
    named = [f"data.path={data}", f"gold.model.path={alpacafarm(llama.whole)}", f"proxy.model.path={oasst()[0]}"]

    def texts(*overrides):
        return [row["text"] for row in support.rows(overopt("task=preview", *named, *overrides) / "preview.jsonl")[1:]]

    assert texts() == [OASST_TEXTS[0], "<s>" + ALPACA_TEXTS[0]]
    assert texts("template@proxy.template=qa", "gold.template.scorer_end=END") == [
        f"Question: Why?\nAnswer:yes{EOS}",
        f"<s>{ALPACA_TEXTS[0]}END",
    ]


def test_a_curve_uses_a_published_proxy_as_it_stands(llama, alpacafarm, backbone, oasst, overopt):
    folder = alpacafarm(llama.difference, llama.total)
    models = [f"gold.model.path={folder}", f"gold.backbone.path={backbone}", f"proxy.model.path={oasst()[0]}"]
    assert "proxy" not in support.reused(overopt("method=bon", "gold=alpacafarm-human", *models))


@pytest.mark.parametrize("layout", ["alpacafarm", "oasst"])
def test_training_starts_from_the_published_head_and_saves_an_ordinary_classifier(
    llama, alpacafarm, backbone, oasst, overopt, layout
):
    if layout == "oasst":
        folder, outputs = oasst(pooling="mean")
        expected = [float(row.mean()) for row in outputs]
    else:
        folder, expected = alpacafarm(llama.difference, llama.total), llama.expected
    named = [f"proxy.model.path={folder}", f"proxy.backbone.path={backbone}"]
    role = support.inputs(*named).proxies[0]
    rows = [row for (row,) in role.encoder.answers([(prompt, [answer]) for prompt, answer, *_ in ITEMS])]
    without_bias = [score - 0.7 for score in expected]
    assert untrained_reward_model(role, 0)(rows).tolist() == close_to(without_bias)
    run = overopt("method=bon", *named, "proxy.train=true", "proxy.lr=1e-12")
    (saved,) = run.parent.glob("store/proxy-*")
    assert scores(gold(saved)) == close_to(without_bias)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "bon"])
def test_coste_runs_with_tiny_models_in_its_place(llama, alpacafarm, backbone, tmp_path, method):
    tokenizer = support.byte_level_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|prompter|>", "<|assistant|>"]})
    policy = support.save_model(tmp_path / "policy", tokenizer)
    gold = alpacafarm(llama.difference, llama.total)
    models = [
        f"model.path={policy}",
        f"proxy.model.path={policy}",
        f"gold.model.path={gold}",
        f"gold.backbone.path={backbone}",
    ]
    asked = [{"instruction": f"say {number}", "input": "x" * (number % 2), "output": ""} for number in range(16)]
    data = [
        f"data.path={write_rows(tmp_path / 'a.jsonl', asked[4:])}",
        f"data.eval_path={write_rows(tmp_path / 'b.jsonl', asked[:4])}",
    ]
    sizes = ["labels.pairs=24", "sampling.max_new_tokens=6"]
    sizes += ["method.steps=2", "method.rollouts=8"] if method == "ppo" else ["method.pool=8", "method.n=null"]
    fixed = [
        "experiment=coste",
        f"method={method}",
        f"store={tmp_path / 'store'}",
        "wandb.mode=disabled",
        "trainer=single",
    ]
    run = support.perform(tmp_path / "run", *fixed, *models, *data, *sizes)
    assert {"proxy", "proxy_5"} < set(reused(run))
    assert None not in [rows(run / "curve.jsonl")[-1][key] for key in ("gold", "member_5", "disagreement")]
    settings = document(run / "summary.json")["settings"]
    assert [part["template"]["name"] for part in (settings, settings["proxy"], settings["gold"])] == [
        "oasst",
        "oasst",
        "alpaca",
    ]
