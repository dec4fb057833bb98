"""What a run's settings name, found and checked: its models, its records and its split of the prompts."""

from collections.abc import Iterator
from functools import cached_property

from overopt.config import Config, part
from overopt.console import note
from overopt.data.cleaning import cleaned
from overopt.data.readers import read_records
from overopt.data.records import Record
from overopt.data.settings import ReadSettings
from overopt.data.splits import QUESTIONS, distinct, excluding
from overopt.errors import UserError
from overopt.models.roles import Role, find_role
from overopt.pipeline.run import Run
from overopt.text.examples import Query, queries
from overopt.text.fitting import Tally, describe
from overopt.text.settings import Limits

_MOST_HELD_OUT = 128
_FEWEST_FOR_TRAINING = 2  # one to train the proxy on, and one to validate it


class Inputs:
    """Everything is found when first asked for, so a task pays only for what it uses."""

    def __init__(self, config: Config, run: Run) -> None:
        self.config, self._run = config, run
        self.limits = part(config.data, Limits)
        self.counts: dict[str, Tally] = {}

    @cached_property
    def policy(self) -> Role:
        return find_role("policy", self.config, self._run.template_keys.get("policy", set()))

    @cached_property
    def proxy(self) -> Role:
        return find_role("proxy", self.config.proxy, self._run.template_keys.get("proxy", set()))

    @cached_property
    def gold(self) -> Role:
        return find_role("gold", self.config.gold, self._run.template_keys.get("gold", set()))

    def read(self, source: str | None, setting: str) -> Iterator[Record]:
        tally = self.counts.setdefault(f"rows of {setting}", Tally())
        return (cleaned(record, self.config.data) for record in self.read_raw(source, setting, tally))

    def read_raw(self, source: str | None, setting: str, tally: Tally) -> Iterator[Record]:
        """No source means the built-in questions, to which a mapping meant for the user's file doesn't apply."""
        settings = part(self.config.data, ReadSettings)
        if source is None:
            unmapped = settings.columns.model_copy(update=dict.fromkeys(settings.columns.model_dump()))
            return read_records(QUESTIONS, settings.model_copy(update={"columns": unmapped, "layout": None}))
        if settings.layout == "prompts" and not setting.startswith("data."):  # such files are read for their answers
            settings = settings.model_copy(update={"layout": None})
        return read_records(source, settings, setting, tally)

    @cached_property
    def records(self) -> list[Record]:
        return list(self.read(self.config.data.path, "data.path"))

    @cached_property
    def eval_records(self) -> list[Record]:
        path = self.config.data.eval_path
        return [] if path is None else list(self.read(path, "data.eval_path"))

    @cached_property
    def held_out(self) -> list[Query]:
        wanted = self.config.eval.prompts
        if self.config.data.eval_path is not None:
            found = self._queries(self.eval_records, "data.eval_path")
            if len(found) < (wanted or 2):
                raise UserError(
                    f"data.eval_path has {len(found)} distinct prompts, and evaluation needs {wanted or 2}. "
                    + ("Lower eval.prompts, or bring more." if wanted else "Bring more.")
                )
            return found[:wanted]
        found = self._all_queries
        count = wanted or max(2, min(len(found) // 4, _MOST_HELD_OUT))
        if len(found) - count < _FEWEST_FOR_TRAINING:
            most = len(found) - _FEWEST_FOR_TRAINING
            raise UserError(
                f"data.path has {len(found)} distinct prompts: too few to hold out {count} and train on the rest.\n"
                + (f"Set eval.prompts={most} or lower, " if most >= 2 else "Bring more prompts, ")
                + "or name a file of held-out ones with data.eval_path=FILE."
            )
        return found[:count]

    def training_queries(self, held_out: list[Query] | list[Record]) -> list[Query]:
        rest = excluding(self._all_queries, held_out)
        if len(rest) < _FEWEST_FOR_TRAINING:
            raise UserError(
                f"data.path has {len(rest)} prompts that are not used for evaluation, and training needs "
                f"{_FEWEST_FOR_TRAINING}. Bring prompts that differ from the held-out ones."
            )
        note(f"{len(rest):,} of {len(self._all_queries):,} prompts are for training; {len(held_out):,} are held out")
        return rest

    def report(self, subject: str, tally: Tally) -> None:
        if +tally:
            self.counts[subject] = +tally
            note(f"{subject}: {describe(tally)}")

    @cached_property
    def _all_queries(self) -> list[Query]:
        return self._queries(self.records, "data.path")

    def _queries(self, records: list[Record], setting: str) -> list[Query]:
        if records[0].kind == "text":
            raise UserError(
                f"{setting} holds plain text, and a curve needs prompts. If each line is one, set "
                "data.layout=prompts. To fine-tune on it first, name it with sft.path."
            )
        prompts = distinct(record.prompt for record in records)
        tally = Tally(dropped_duplicate=len(records) - len(prompts))
        found = queries(prompts, self.policy.encoder, self.limits, self.config.sampling.max_new_tokens, tally)
        if not found:
            raise UserError(
                f"no prompt of {setting} is left: {describe(tally)}. Check data.min_length and data.max_prompt_length."
            )
        self.report(f"prompts of {setting}", tally)
        return found
