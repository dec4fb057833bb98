"""`make gpu-check` and the speed benchmark, rehearsed on the CPU with tiny shapes. No time is asserted."""

import importlib
import sys

import pytest
import support
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode


@pytest.fixture
def gpu_check(monkeypatch):
    """In this process, which has torch imported. The benchmark's modules have common names, so they leave again."""
    monkeypatch.syspath_prepend(support.ROOT / "benchmarks")
    verbosity = transformers.logging.get_verbosity()
    yield importlib.import_module("gpu_check")
    transformers.logging.set_verbosity(verbosity)
    for name in ("gpu_check", *(path.stem for path in (support.ROOT / "benchmarks/speed").glob("*.py"))):
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_the_rehearsal_passes(gpu_check, tmp_path):
    """The other ZeRO stages differ by one word, and pytest would only skip the GPU tests."""
    report = tmp_path / "report.md"
    status = gpu_check.main(["--rehearse", f"--output={report}", "zero2", "bf16", "memory", "speed"])
    text = report.read_text()
    assert status == 0, text
    assert text.count(": passed in") == 4
    assert f"- transformers: {transformers.__version__}" in text and "This is a rehearsal" in text
    assert all(f"| {case.name} | a tiny Qwen2 |" in text for case in gpu_check.CASES.values())


def test_a_failing_check_stops_no_other_and_shows_no_secret(gpu_check, tmp_path, monkeypatch):
    (tmp_path / "leaking.py").write_text("import os\nraise SystemExit(f'it broke {os.environ.get(\"MY_API_KEY\")}')")
    monkeypatch.setenv("MY_API_KEY", "made-up-secret")
    monkeypatch.setattr(gpu_check.Work, "write_models", lambda _: None)
    monkeypatch.setattr(gpu_check.Work, "prompts", lambda *_: [])
    monkeypatch.setattr(gpu_check.Checks, "tests", lambda checks: checks._python(tmp_path, "leaking"))
    monkeypatch.setattr(gpu_check.Checks, "memory", lambda _: "It fits.")
    assert gpu_check.main(["--rehearse", f"--output={tmp_path / 'report.md'}", "tests", "memory"]) == 1
    text = (tmp_path / "report.md").read_text()
    assert "tests: FAILED" in text and "it broke" in text and "memory: passed" in text
    assert "made-up-secret" not in text


def test_without_a_gpu_it_says_so(gpu_check, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])
    assert "sees no GPU" in capsys.readouterr().err


@pytest.mark.parametrize("kind, options", [("gpt_neox", {}), ("qwen2", {"num_key_value_heads": 1})])
def test_a_limit_counts_the_products_of_a_plain_pass(gpu_check, tmp_path, kind, options):
    folder = support.save_model(tmp_path, support.word_tokenizer(list("abc")), kind, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 7, dtype=torch.long), logits_to_keep=3)
    counted = counter.get_flop_counts()
    rotary = sum(sum(own.values()) for name, own in counted.items() if name.endswith("rotary_emb"))
    costs, masked = sys.modules["products"].Costs.of(folder), 7 * 6 // 2
    assert costs.forward([(5, [3])]) + masked * costs.pair == counter.get_total_flops() - rotary
    assert costs.scoring([(5, [3, 3])]) == 2 * costs.scoring([(5, [3])]) - costs.scoring([(5, [])])
