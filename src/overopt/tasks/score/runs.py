"""Scoring what overopt wrote itself: a run folder, or its samples.jsonl alone."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from overopt.analysis.answers import curve_of
from overopt.analysis.curve import AUDIT, CHANCE
from overopt.analysis.doubts import gold_settings
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.files import Row, in_one_move, read_json, read_jsonl, typed_path, write_json, write_jsonl
from overopt.base.settings import flattened, is_under
from overopt.config import Run, part
from overopt.data.logs.prompts import Prompts
from overopt.data.reading import Reading
from overopt.data.settings import ReadSettings
from overopt.functions.secrets import comparable
from overopt.reporting.effective import OF_CALLING
from overopt.reporting.result import POINTS_FILE, SAMPLES_FILE, Measured, write_measured
from overopt.reporting.terminal import print_files
from overopt.reporting.tracking import Tracker
from overopt.runs.claim import adding_best_policy
from overopt.runs.execute import from_planning, write_summary
from overopt.runs.folder import CURVE_FILES, POLICIES, export_best, labelled_by_models, publish_curve
from overopt.runs.rounds import with_gold_of, without_gold
from overopt.runs.saved_settings import without_secrets
from overopt.runs.sheet import offer_sheet, read_sheet
from overopt.stages.inputs import Inputs
from overopt.stages.late_scores import SheetScores, with_late_scores
from overopt.store.stage import Stage
from overopt.store.store import Builds

_NAMING = ("_target_", "model.path", "served_model", "url", "kind")
_OF_SPENDING = {"gold.budget", "gold.when", "gold.on_missing"}  # these name no gold
_SAMPLE_FIELDS = {"method", "prompt_index", "instruction", "input", "answer", "proxy_raw"}
_OF_THE_MACHINE: tuple[str, ...] = (".when", ".budget", ".path", ".file", ".allow_pickle", ".trust_remote_code")
_OF_THE_MACHINE += tuple(f".{key}" for key in OF_CALLING)


def is_from_a_run(path: Path) -> bool:
    if path.is_dir():
        return (path / POINTS_FILE).is_file()
    with suppress(OSError, ValueError, StopIteration, TypeError):
        return path.suffix == ".jsonl" and set(next(read_jsonl(path))) >= _SAMPLE_FIELDS
    return False


def _is_of_the_machine(key: str, own: Row) -> bool:
    """Whether a setting, such as a path, may differ from the run's. A function's argument may not be left out."""
    return key.endswith(_OF_THE_MACHINE) and (key in own or not key.startswith("gold.arguments."))


def _is_of_gold(warning: Row) -> bool:
    return warning["code"] in ("gold_constant", "past_peak", "too_few") or warning["message"].startswith(
        ("The gold ", "gold")
    )


@dataclass
class EarlierRun:
    path: Path
    inputs: Inputs
    run: Run

    def plan(self) -> Stage[Measured] | None:
        config = self.inputs.config
        if config.score.proxy:
            raise UserError("score.proxy: a run's answers keep the scores of the proxy they were optimized for.")
        if self._folder and self._folder.resolve() == self.run.folder.resolve():
            raise UserError("hydra.run.dir is the folder to be scored. Name another, or leave it out.")
        self.inputs.warn_unused(["method.n", "proxy"], "a run's curve keeps its points and its proxy")
        if config.score.sheet:
            scores = read_sheet(config, typed_path(config.score.sheet), self._folder)
            return with_late_scores(self.inputs, SheetScores(self._measured, scores), with_gold=False)
        if not (self.inputs.has_gold or config.metrics):  # it is here for a sheet
            return None
        if self.inputs.keeps_rows and self._measured.curve.method == AUDIT:
            reading = Reading(str(self.path), part(config.data, ReadSettings), "data.path", True, True)
            self.inputs.hand_to_scorers(Prompts.of_samples(self._measured.samples(), SAMPLES_FILE, reading))
        if self._summary and self.inputs.has_gold:
            own = config.gold.model_dump(mode="json")
            own |= {"arguments": comparable(own.get("arguments", {}))}
            self._check_gold(flattened(gold_settings(self._summary), "gold."), flattened(own, "gold."))
        return with_late_scores(self.inputs, self._measured, self.inputs.has_gold)

    def conclude(self, builds: Builds, tracker: Tracker) -> None:
        config, earlier = self.inputs.config, self._summary
        measured = Measured.in_folder(list(builds.values())[-1].folder) if builds else self._without_gold()
        has_gold = self.inputs.has_gold or bool(config.score.sheet)
        known = {key: earlier.get(key) for key in ("proxy_accuracy", "proxy_accuracy_se", "checkpoints", "unfinished")}
        if self._folder and len(policies := sorted((self._folder / POLICIES).glob("step-*"))) > 1:
            known["checkpoints"] = [{"step": int(each.name[5:]), "path": str(each.absolute())} for each in policies]
        if rounds := earlier.get("rounds"):  # another gold's peaks must not stand beside this one's
            rounds = without_gold(rounds) if has_gold else rounds
            known["rounds"] = rounds if known["unfinished"] else with_gold_of(measured.curve, rounds)
        kept = [name for name in earlier.get("model_labelled", ()) if name != "gold" or not has_gold]
        slice_by = config.eval.slice_by or earlier.get("slice_by")
        findings = publish_curve(
            measured, known | labelled_by_models(config, kept), self.run.folder, tracker, slice_by=slice_by
        )
        scores = (sample | {"gold_scores": [sample["gold_raw"]]} for sample in measured.samples())
        write_jsonl(self.run.folder / "scores.jsonl", scores)
        made_with = earlier.get("run_settings", earlier.get("settings"))  # this job's own say nothing of the policy
        origin = {"length_unit": earlier.get("length_unit"), "run_settings": made_with}
        keeps_gold = not has_gold and "gold" in measured.curve.units  # this job only added a metric
        if keeps_gold and earlier:
            origin["gold_settings"] = gold_settings(earlier)
        if "audit" in earlier:
            origin["audit"] = earlier["audit"] | ({} if keeps_gold else {"gold": None})
        write_summary(findings | origin | self._carried_over(keeps_gold), builds, self.inputs.config, self.run)
        print_files(self.run.folder, ["scores.jsonl", *CURVE_FILES, "summary.json"])
        offer_sheet(measured, config, self.run.folder)
        if self._folder and "gold" not in self._measured.curve.units and has_gold:
            self._complete(self._folder, findings)
        elif self._folder and has_gold:
            note(f"{self._folder} has gold scores of its own, and stays as it is.")

    def _without_gold(self) -> Measured:
        """A copy of the curve without gold, for a sheet. People's scores will complete it."""

        def samples() -> Iterator[Row]:
            for sample in self._measured.samples():
                yield {name: each for name, each in sample.items() if not name.startswith(("gold/", CHANCE))} | {
                    "gold_raw": None
                }

        return write_measured(self.run.folder, curve_of(samples(), self._measured.curve), samples())

    def _carried_over(self, keeps_gold: bool) -> Row:
        """What the run said of its policy and proxy still holds. What it said of gold goes with gold's scores."""
        own, earlier = from_planning(self.inputs), self._summary
        templates = {role: each for role, each in earlier.get("templates", {}).items() if keeps_gold or role != "gold"}
        kept = [each for each in earlier.get("warnings", ()) if each["code"] != "secret"]
        kept = [each for each in kept if keeps_gold or not _is_of_gold(each)]
        identities = earlier.get("identities", {})
        if self.inputs.has_gold or self.inputs.config.score.sheet:
            identities = {name: each for name, each in identities.items() if name != "gold"} | own["identities"]
        carried = {"templates": templates | own["templates"], "warnings": [*kept, *own["warnings"]]}
        return carried | {"identities": identities}

    def _check_gold(self, earlier: Row, own: Row) -> None:
        """A setting that was forgotten here would give another curve, and complete the run with it."""
        was, now = (
            Path(next(filter(None, (flat.get(f"gold.{key}") for key in _NAMING)))).name for flat in (earlier, own)
        )
        is_named = bool(set(self.run.typed("gold", "experiment")) - _OF_SPENDING)
        if was == "none" and not is_named:
            raise UserError("gold: the run had none. Name one, as in gold.model.path=…, gold._target_=… or gold=judge.")
        if was != now and is_named:
            note(f"gold: scoring with {now}, where the run named {was}.")
            return
        typed = [key for key in self.run.typed("gold") if key != "gold"]
        forgotten = [
            f"{key}={value!r}"
            for key, value in earlier.items()
            if own.get(key) != value and not is_under(key, typed) and not _is_of_the_machine(key, own)
        ]
        is_waiting = "gold" not in self._measured.curve.units
        if is_waiting and earlier.get("gold.budget") and "gold.budget" not in typed:  # or gold would score them all
            forgotten.insert(0, f"gold.budget={earlier['gold.budget']}")
        if was != now or forgotten:
            raise UserError(
                f"gold: the run had other gold settings: {', '.join(forgotten[:6]) or was}.\n"
                "Repeat its gold overrides here. To change one on purpose, type it with its new value."
            )

    def _complete(self, folder: Path, findings: Row) -> None:
        """Each file is replaced in one move, and the points last: until then, the run counts as waiting for gold."""
        own, summary = read_json(self.run.folder / "summary.json"), self._summary | findings
        summary["stages"] = [stage for stage in summary["stages"] if stage["name"] != "gold"] + own["stages"]
        summary["settings"]["gold"] = own["settings"]["gold"]
        summary["usage"] = summary.get("usage", {}) | own.get("usage", {})
        summary |= {key: own[key] for key in ("templates", "identities")}
        summary["warnings"] = [  # a secret lies in the folder of the job that it was typed for
            *(each for each in summary.get("warnings", ()) if each["code"] == "secret"),
            *(each for each in own["warnings"] if each["code"] != "secret"),
        ]
        with adding_best_policy(folder):
            export_best([folder / POLICIES], folder, findings["peak"].get("step"))
        with in_one_move(folder / "summary.json") as draft:
            write_json(draft, summary)
        for name in sorted(CURVE_FILES, key=lambda name: name == POINTS_FILE):
            with in_one_move(folder / name) as draft:
                shutil.copyfile(self.run.folder / name, draft)
        print_files(folder, ["the completed curve"])

    @cached_property
    def _folder(self) -> Path | None:
        folder = self.path.parent if self.path.name == SAMPLES_FILE else self.path
        return folder if (folder / POINTS_FILE).is_file() else None

    @cached_property
    def _summary(self) -> Row:
        try:
            return without_secrets(read_json(self._folder / "summary.json"), self._folder) if self._folder else {}
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self._folder}/summary.json is damaged. Copy the run folder again.") from error

    @cached_property
    def _measured(self) -> Measured:
        """It goes through the answers once, so that a file that was cut short fails before gold is loaded."""
        try:
            if self._folder is None:
                sizes = Counter(row["step" if "step" in row else "prompt_index"] for row in read_jsonl(self.path))
                is_log = next(read_jsonl(self.path))["method"] == AUDIT
                if not is_log and (min(sizes) != 0 or len(set(sizes.values())) > 1):
                    raise ValueError("a run has equally many answers at each step, or for each prompt")
                return Measured(curve_of(read_jsonl(self.path)), self.path)
            measured = Measured.in_folder(self._folder)
            rows = zip(measured.curve.rows(), curve_of(measured.samples(), measured.curve).rows(), strict=True)
            if not all(stored.items() <= found.items() for stored, found in rows):  # today's may have more fields
                raise ValueError("the answers don't give the stored curve")
            return measured
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise UserError(
                f"{self.path}: its samples are incomplete or were edited. Copy the whole run folder."
            ) from error
