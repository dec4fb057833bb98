"""Each stage's version, key and result on the fixture's inputs, as `pins.json` holds them.

A change that alters a stage's key or result must raise its version, or users would be served the old result from
their stores. After raising it, pin the stage again, from the repository's root:

    PYTHONPATH=src:tests .venv/bin/python -m release.pins                # all stages
    PYTHONPATH=src:tests .venv/bin/python -m release.pins ppo/optimize   # or some, parents first

That writes the pins of stages whose version was raised, and refuses those that changed without.

A pin is named COMMAND/STAGE, after the first command of `fixture.RUNS` that builds it. The stage is built on the
release's own files of its parents, so neither their rounding nor a later correction of them reaches its pin.
"""

import hashlib
import io
import json
import re
import shutil
import sys
from collections import defaultdict
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import support
import torch
import transformers
from release import fixture
from release.interface import flat

FILE = Path(__file__).with_name("pins.json")
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}

RUN_STAGES = fixture.released_stages()
NAMES = {}  # of the pins, by the stage's folder in the release's store
for _run, _folders in RUN_STAGES.items():
    for _folder in _folders:
        NAMES.setdefault(_folder, f"{_run}/{_folder.partition('-')[0]}")
FOLDERS = {name: folder for folder, name in NAMES.items()}


def read():
    return support.document(FILE) if FILE.exists() else {}


def overopt(root, *overrides):
    """The command, typed in the unpacked fixture."""
    with chdir(root):
        return support.perform(root / "today", *fixture.COMMON, *overrides)


def rebuilt(root, name, pins):
    """Builds one stage anew, and returns what its pin should be."""
    run, stage = name.split("/")
    shutil.rmtree(root / "store" / FOLDERS[name])
    for parent in RUN_STAGES[run][: RUN_STAGES[run].index(FOLDERS[name])]:
        (root / "store" / parent).rename(root / "store" / f"{parent.partition('-')[0]}-{pins[NAMES[parent]]['key']}")
    return observed(support.stage_folder(overopt(root, *fixture.RUNS[run]), stage))


def observed(folder):
    manifest = support.document(folder / "stage.json")
    of_the_machine = ("timing", "trainer", "versions", "device")
    facts = {name: value for name, value in manifest["facts"].items() if name not in of_the_machine}
    columns = defaultdict(list)
    _collect(facts, "facts", columns)
    for entry in support.rows(folder / "log.jsonl"):
        _collect(entry["row"], f"log {entry['section']}", columns)
    for file in sorted(set(folder.glob("*.jsonl")) - {folder / "log.jsonl"}):
        _collect(support.rows(file), file.name, columns)
    for file in folder.glob("points.json"):
        _collect(support.document(file), file.name, columns)
    for file in sorted(folder.rglob("model.safetensors")):
        columns[f"{file.relative_to(folder).as_posix()} outputs"] = _outputs(file.parent)
    columns.pop("log train accuracy", None)  # at the first step every margin is zero, and rounding gives it a sign
    result = {name: _summary(values) for name, values in columns.items()}
    return {"version": manifest["version"], "key": folder.name.partition("-")[2], "result": result}


def differences(pinned, found):
    """A result may gain fields."""
    lines = [
        f"{part}: {pinned[part]} became {found[part]}" for part in ("version", "key") if pinned[part] != found[part]
    ]
    for name, was in pinned["result"].items():
        now = found["result"].get(name, "nothing")
        are_numbers = isinstance(was, list) and isinstance(now, list) and len(was) == len(now)
        if not (np.allclose(now, was, **TOLERANCE) if are_numbers else now == was):
            lines.append(f"{name}: {was} became {now}")
    return lines


def repin(name, pins, found):
    """Updates `pins`, or returns why it won't."""
    if name not in pins or found["version"] > pins[name]["version"]:
        pins[name] = found
        return []
    return differences(pins[name], found)


def _collect(value, name, columns):
    """The leaves of JSON, with those of a list's items in one column."""
    if isinstance(value, dict):
        for key, item in flat(value).items():
            if item != {}:
                _collect(item, f"{name} {key}", columns)
    elif isinstance(value, list):
        for item in value:
            _collect(item, name, columns)
    else:
        columns[name].append(value)


def _summary(values):
    """A few numbers as they are, and many by their count, mean, spread and a mean that depends on their order.
    Anything else must match exactly.
    """
    if not all(type(value) in (int, float) for value in values):
        if any(isinstance(value, float) for value in values):  # with gaps
            return _summary([0.0 if value is None else value for value in values])
        text = json.dumps(values)
        return (
            text
            if len(text) <= 40
            else f"{len(values)} values, sha256 {hashlib.sha256(text.encode()).hexdigest()[:12]}"
        )
    if len(values) > 4:
        values = [len(values), np.mean(values), np.std(values), np.mean(values * np.cos(np.arange(len(values))))]
    return [round(float(value), 6) + 0.0 for value in values]


@torch.no_grad()
def _outputs(folder):
    """Not the weights: where a gradient is zero but for rounding, Adam steps in a direction that rounding decides."""
    (architecture,) = support.document(folder / "config.json")["architectures"]
    model = getattr(transformers, architecture).from_pretrained(folder).eval()
    logits = model(input_ids=torch.arange(2, 122).reshape(12, 10)).logits
    return (logits[..., 2:] if logits.ndim == 3 else logits).flatten().tolist()  # the pad token's would drown the rest


def main(names):
    if unknown := [name for name in names if name not in FOLDERS]:
        sys.exit(f"There is no pin {unknown[0]}. Choose from {', '.join(FOLDERS)}.")
    pins, refused = read(), []
    for name in names or FOLDERS:
        with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
            found = rebuilt(fixture.unpack(Path(scratch)), name, pins)
        if lines := repin(name, pins, found):
            refused.append(f"{name} changed, and its version wasn't raised:\n  " + "\n  ".join(lines))
        print(
            f"{name}:",
            "refused" if lines else f"pinned at version {found['version']}" if pins[name] is found else "as pinned",
        )
    numbers_in_one_line = re.sub(
        r"\[\n[^]]*]", lambda match: json.dumps(json.loads(match[0])), json.dumps(pins, indent=2)
    )
    FILE.write_text(numbers_in_one_line + "\n")
    sys.exit("\n".join(refused) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
