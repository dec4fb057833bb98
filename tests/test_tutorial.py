"""The manual as a reader uses it: the tutorial runs, the other commands are valid, and the links lead somewhere."""

import gc
import logging
import os
import re
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import support

from overopt.base import process
from overopt.cli import main

CONF = support.ROOT / "conf"
DOCS = support.ROOT / "docs"
README = support.ROOT / "README.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# For each step of the tutorial, the lines that it tells the reader to look at. The page must show each, and the step
# must print it. They leave open whatever depends on the models.
LINES = {
    "2. Check that it works": [r"Wrote curve\.png, curve\.jsonl, samples\.jsonl, .*, policy/ in outputs/"],
    "3. Look at what the models read": [
        r"questions\.jsonl, line 1 \| policy \| template qa \| \d+ tokens\nQuestion: What do owls eat\?\nAnswer:$",
        r"questions\.jsonl, line 1 \| proxy \| template qa \| reasoning shown",
        r"Answer:⟦ \(the answer\)«<\|endoftext\|>»⟧$",
        r"questions\.jsonl, line 1 \| gold \| template pair \| reasoning shown",
        r"«\[CLS\]» what do owls eat\?«\[SEP\]»⟦.*⟧«\[SEP\]»$",
    ],
    "4. Draw the curve": [
        r"\d+ of 600 prompts are for training; \d+ are held out$",
        *(rf"{stage}: (building|reused)$" for stage in ("samples", "gold_scores", "labels", "proxy", "optimize")),
        r" +step +KL +proxy +gold +length",
        r" +0 +0\.00 +\+0\.00 ± \S+ +\+0\.00 ± ",
        r".* highest *$",
        r"Verdict: (overoptimized|degraded|rising|plateau|no_gain)\. Gold ",
        r"Proxy accuracy on held-out pairs: \d\.\d+",
        r"Warning: .* were cut at sampling\.max_new_tokens=\d+",
    ],
    "6. Look at the answers": [r".*\?\nstep  0  proxy \S+  gold \S+  ['\"]", r"step +[1-9]\d*  proxy "],
    "7. Change one thing": [
        *(rf"{stage} +reuse " for stage in ("samples", "gold_scores")),
        *(rf"{stage} +build\b" for stage in ("labels", "proxy", "pool", "pool_proxy", "pool_gold", "optimize")),
    ],
    "8. Compare the runs": [
        r"Gold .* \d runs",
        r"Peak gold ranges from \S+ for “noise=0(\.3)?” to \S+ for “noise=0(\.3)?”\.$",
        r"(No change is clear between|Going from) “noise=0” (and|to) “noise=0\.3”",
        r"Wrote report\.html, fits\.json, runs\.csv, curves\.csv, answers\.csv, figures/ in outputs/noise-report$",
        r"Change in peak gold: \S+ \(95%: \S+ to \S+\)$",
    ],
}


def commands(block):
    """The arguments of each `overopt` command in a block of shell."""
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["overopt"]]


def name(page):
    return str(page.relative_to(support.ROOT))


@pytest.fixture
def terminal(tiny, tmp_path, monkeypatch):
    """Runs the command in an empty folder on the tiny models. Afterwards, undoes what it set up in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "_is_ours", False)
    root, ours = logging.getLogger(), logging.getLogger("overopt")
    levels, thresholds = (root.level, ours.level), gc.get_threshold()

    def run(arguments):
        flags = [each for each in arguments if each.startswith("-")]
        overrides = [*tiny.overrides, "data.path=null", "wandb.mode=disabled"]
        overrides += [each for each in arguments if each not in flags]
        monkeypatch.setattr(sys, "argv", ["overopt", *flags, "trainer=single", *overrides])
        with mock.patch.dict(os.environ), mock.patch.object(root, "handlers", []):
            main()

    yield run
    root.setLevel(levels[0])
    ours.setLevel(levels[1])
    gc.set_threshold(*thresholds)


@pytest.mark.slow
def test_the_tutorial_prints_and_writes_what_it_says(terminal, capsys):
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    steps = dict(step.split("\n", 1) for step in page.split("\n## ")[1:])
    del steps["1. Install"]
    assert [title for title, text in steps.items() if BLOCK.search(text)] == list(LINES)

    for title, patterns in LINES.items():
        shown = ""
        for language, block in BLOCK.findall(steps[title]):
            if language == "bash":
                (arguments,) = commands(block.replace("seed=0,1,2", "seed=0,1"))  # two are enough for an interval
                terminal(arguments)
            elif language == "python":
                exec(block, {})
            else:
                shown += block
        printed = capsys.readouterr().out
        for pattern in patterns:
            assert re.search(f"^{pattern}", shown, re.MULTILINE), f"step {title} doesn't show {pattern}"
            assert re.search(f"^{pattern}", printed, re.MULTILINE), f"step {title} doesn't print {pattern}:\n{printed}"

    mentioned = re.findall(r"`(outputs/[^`]+)`", page)
    assert "outputs/noise-report/report.html" in mentioned
    assert [path for path in mentioned if not Path(path).exists()] == []
    variants = support.document("outputs/noise-report/fits.json")["variants"]
    assert [(each["name"], each["seeds"]) for each in variants] == [("noise=0", [0, 1]), ("noise=0.3", [0, 1])]


@pytest.mark.slow
def test_the_commands_of_the_readme_and_the_guides_compose():
    """Composing is slow, so the settings of all commands that use one method are composed together."""
    by_method = defaultdict(dict)
    for page in [README, *sorted(DOCS.glob("how-to/*.md"))]:
        blocks = [block for language, block in BLOCK.findall(page.read_text(encoding="utf-8")) if language == "bash"]
        for arguments in (arguments for block in blocks for arguments in commands(block)):
            if "--config-dir" in arguments:  # test_own_methods.py runs that
                continue
            overrides = dict(each.split("=", 1) for each in arguments if not each.startswith("-"))
            for key, written in overrides.items():
                values = written.split(",") if "-m" in arguments else [written]
                if (group := CONF / key).is_dir():
                    assert set(values) <= {entry.stem for entry in group.iterdir()}, f"{name(page)}: {key}={written}"
                else:
                    by_method[overrides.get("method", "ppo").split(",")[0]][key] = values[0]
    assert "proxy.members" in by_method["ppo"]
    for method, settings in by_method.items():
        support.compose(f"method={method}", *(f"{key}={value}" for key, value in settings.items()))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_to_files_and_headings_that_exist():
    links = [
        (page, link)
        for page in [README, *sorted(DOCS.rglob("*.md"))]
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
        if "://" not in link
    ]
    assert (README, "docs/tutorial.md") in links
    assert [f"{name(page)}: {link}" for page, link in links if not leads_somewhere(link, page)] == []
