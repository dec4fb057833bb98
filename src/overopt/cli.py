"""Hydra in, typed settings out."""

import difflib
import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, get_args

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from overopt.algorithms.settings import METHODS
from overopt.base import ranks
from overopt.base.errors import UserError, first_line, release_frames
from overopt.base.files import Row, typed_path
from overopt.base.process import STOPPED, interrupt, on_sigterm, prepare_process, read_any_arguments
from overopt.base.settings import CONF, Settings
from overopt.config import Config, Run, key_of
from overopt.distributed.launch import stop_workers_ranks
from overopt.distributed.places import Place, given_place, take_share
from overopt.distributed.requeue import requeued_if_stopped
from overopt.distributed.team import joined
from overopt.functions import secrets
from overopt.reporting.settings import Report
from overopt.scorers.settings import MAY_HOLD_SECRETS, Calling
from overopt.text.settings import Template

_HYDRA_STATE = (GlobalHydra, JobRuntime, VersionBase)
_SCORER = r"(gold|proxy|sampling|metrics(\.\w+)?)"
_PRIVATE = rf"~?{_SCORER}(\.({'|'.join(MAY_HOLD_SECRETS)}|members)(\W.*)?)?"  # keys under which a secret may stand
_DEFAULT_TEMPLATES = {
    "policy": ("template", "qa"),
    "proxy": ("proxy.template", "qa"),
    "gold": ("gold.template", "pair"),
}


def main() -> None:
    read_any_arguments()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # hands errors to the lines below
    with TemporaryDirectory() as scratch, on_sigterm(stop_workers_ranks):
        try:
            sys.argv[1:] = _with_safe_folder_names(list(map(_with_null_as_none, sys.argv[1:])))
            if place := given_place():
                sys.argv[1:] = _for_rank(sys.argv[1:], place, scratch)
            _job()
        except UserError as error:
            _fail(str(error))
        except (HydraException, OmegaConfBaseException) as error:
            _fail(_without_secret_values(_explain_composition(error), sys.argv[1:]))
        except OSError as error:
            _fail(f"{error}\nCheck the path, its permissions and the free disk space.")
        except BrokenExecutor:
            _fail("a worker of the sweep was killed. Lower hydra.launcher.n_jobs if memory ran out, and repeat it.")
        except KeyboardInterrupt:
            print("Interrupted. The same command goes on from the last saved state.", file=sys.stderr)
            sys.exit(STOPPED)
        except RuntimeError as error:
            if type(error).__name__ != "UncompletedJobError":  # submitit's, which quotes the job's whole log
                raise
            _fail(
                f"a job of the sweep was cancelled or killed: {first_line(error).partition(' with path')[0]}. Its log "
                "is in the sweep's .submitit/ folder. The same command goes on from the last saved state."
            )


def _fail(message: str) -> NoReturn:
    needs_rank = ranks.count() > 1 and not re.match(r"ranks? \d", message)
    sys.exit(f"error: rank {ranks.index()}: {message}" if needs_rank else f"error: {message}")


def _for_rank(arguments: list[str], place: Place, scratch: str) -> list[str]:
    """The arguments of a process that torchrun, deepspeed or srun started. Only the main rank gets a run folder."""
    kept = [argument for argument in arguments if not argument.startswith(("--local_rank=", "--local-rank="))]
    if place.index == 0:
        return kept
    return _with_overrides(kept, f"hydra.run.dir='{scratch}'", f"hydra.sweep.dir='{scratch}'")


def _with_null_as_none(override: str) -> str:
    """Hydra takes no null for a group."""
    return re.sub(r"(?<=[=,])(null|None)(?=,|$)", "none", override) if override.startswith("gold=") else override


def _with_safe_folder_names(arguments: list[str]) -> list[str]:
    """Hydra can name a folder after the overrides, and then writes out the environment variables in them."""
    if not any("hydra.job.override_dirname" in each or "hydra:job.override_dirname" in each for each in arguments):
        return arguments
    setting, excluded = "hydra.job.config.override_dirname.exclude_keys", list[Any]()
    for parsed in OverridesParser.create().parse_overrides([each for each in arguments if _is_override(each)]):
        line, key = str(parsed.input_line), parsed.key_or_group
        if key == setting:
            excluded += parsed.value()  # type: ignore[arg-type]
        elif _without_secrets(line) != line or (re.fullmatch(_PRIVATE, key) and "${" in line):
            if parsed.is_sweep_override():
                raise UserError(f"{key} would be written out in the jobs' folder names. Remove override_dirname.")
            excluded.append(key)
    return _with_overrides(arguments, f"{setting}={json.dumps(excluded)}") if excluded else arguments


def _with_overrides(arguments: list[str], *more: str) -> list[str]:
    """Add overrides after the last one, since Hydra takes no flag between two of them."""
    end = max((index for index, each in enumerate(arguments) if _is_override(each)), default=len(arguments) - 1) + 1
    return [*arguments[:end], *more, *arguments[end:]]


def _is_override(argument: str) -> bool:
    return "=" in argument and not argument.startswith("-")


@hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
def _job(composed: DictConfig) -> None:
    """Hydra's launchers call this in processes of their own, which never see `main`."""
    job = HydraConfig.get()
    written: Any = OmegaConf.to_container(job.overrides, resolve=False)  # reading one would resolve ${oc.env:…} in it
    overrides = tuple(written["task"])
    sys.argv[1:] = map(_without_secrets, sys.argv[1:])  # Hydra is done with it, and W&B saves it
    sweep = Path(job.sweep.dir).name if job.mode == RunMode.MULTIRUN else None
    is_submitted = bool(sweep) and "submitit" in job.launcher["_target_"]
    prepare_process()
    if place := given_place():
        ranks.take_place(place.index, place.count)
        if sweep and not is_submitted:
            raise UserError("a sweep can't run under torchrun, deepspeed or srun. Use hydra/launcher=slurm.")
    if sweep and (workers := job.launcher.get("n_jobs", 1)) != 1:
        take_share(workers if workers > 0 else os.cpu_count() or 1, Path(job.sweep.dir))
    try:
        with requeued_if_stopped() if is_submitted else on_sigterm(interrupt):
            perform(composed, Path(job.runtime.output_dir), overrides, sweep, _swept_keys(job) if sweep else ())
    except Exception as error:
        if sweep:  # Hydra goes on to the next job, keeps this error, and at the end reports only the first
            print(f"error in job {job.job.num}: {error}", file=sys.stderr)
            release_frames(error)
        raise


def perform(
    composed: DictConfig, folder: Path, overrides: tuple[str, ...], sweep: str | None = None, swept: Iterable[str] = ()
) -> None:
    config = typed(composed)
    shown, template_keys = tuple(map(_without_secrets, overrides)), _chosen_template_keys(composed, overrides)
    run = Run(folder, shown, sweep, template_keys, frozenset(swept), tuple(_secret_warnings(config)))
    if config.builds_stages:
        with _among_ranks(config):
            run_task(config, run)
    elif ranks.is_main():
        run_task(config, run)


class ReportAfterSweep(Callback):
    """`hydra/callbacks=report`. Hydra calls it once all jobs have succeeded."""

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if config.dry_run:
            return
        sweep = Path(config.hydra.sweep.dir).absolute()
        settings, run = compose(("task=report",), {})
        given: Any = OmegaConf.to_container(config.report, resolve=True)
        report = Report.model_validate(given | {"runs": [*Report.model_validate(given).runs, str(sweep)]})
        (sweep / "report").mkdir(exist_ok=True)
        logging.root.setLevel(logging.WARNING)  # outside a job, Hydra prints every library's notes
        logging.getLogger("overopt").setLevel(logging.INFO)
        try:
            run_task(settings.model_copy(update={"report": report}), replace(run, folder=sweep / "report"))
        except UserError as error:  # Hydra would turn it into a warning
            _fail(f"{error}\nThe runs are finished. Report on them with task=report report.runs={sweep}")


def _among_ranks(config: Config) -> AbstractContextManager[None]:
    if not (place := given_place()):
        return nullcontext()
    from overopt.store.store import JOBS, Store

    return joined(place, Store(config.store).root / JOBS, config.trainer.patience)


def run_task(config: Config, run: Run) -> None:
    if config.builds_stages and ranks.is_main():
        from overopt.runs.claim import claimed

        with claimed(config, run) as own:
            _run_task(config, own)
    else:
        _run_task(config, run)


def _run_task(config: Config, run: Run) -> None:
    if config.has_stages and config.trainer.is_auto("precision"):
        from overopt.runs.precision import with_precision

        config = with_precision(config)
    importlib.import_module(f"overopt.tasks.{config.task}").run(config, run)


def prepare(overrides: tuple[str, ...], callables: Mapping[str, Callable[..., Any]]) -> tuple[Config, Run]:
    """For `overopt.run`. Hydra starts no job here, so it saves no overrides, and no secret in them."""
    if given_place():
        raise UserError("overopt.run starts its own ranks. Under torchrun, deepspeed or srun, use the command.")
    return compose(overrides, callables)


def compose(overrides: tuple[str, ...], callables: Mapping[str, Callable[..., Any]]) -> tuple[Config, Run]:
    overrides = tuple(map(_with_null_as_none, overrides))
    try:
        if any(each.is_sweep_override() for each in OverridesParser.create().parse_overrides(list(overrides))):
            raise UserError("overopt.run makes one run. Call it in a loop for a sweep, or quote a value with commas.")
        with _own_hydra():
            whole = hydra.compose("config", _with_safe_folder_names(list(overrides)), return_hydra_config=True)
        composed = OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"])
        config, folder = typed(composed), typed_path(whole.hydra.run.dir).absolute()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_without_secret_values(_explain_composition(error), overrides)) from None
    shown, template_keys = tuple(map(_without_secrets, overrides)), _chosen_template_keys(composed, overrides)
    return config, Run(folder, shown, template_keys=template_keys, callables=callables)


@contextmanager
def _own_hydra() -> Iterator[None]:
    """The caller may be a Hydra application too, and Hydra keeps its state in singletons."""
    singletons: dict[Any, Any] = Singleton._instances
    theirs = {kind: singletons.pop(kind) for kind in _HYDRA_STATE if kind in singletons}
    try:
        hydra.initialize_config_dir(str(CONF), job_name="overopt", version_base="1.3")
        yield
    finally:
        for kind in _HYDRA_STATE:
            singletons.pop(kind, None)
        singletons.update(theirs)


def typed(composed: DictConfig) -> Config:
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    written: Any = OmegaConf.to_container(composed, resolve=False)
    for role in ("gold", "proxy", "sampling"):
        _mark_origins(values[role], written[role])
    for name, metric in values["metrics"].items() if isinstance(values["metrics"], dict) else ():
        _mark_origins(metric, written["metrics"][name])
        values["metrics"][name] = _completed(metric) if isinstance(metric, dict) else metric
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(map(_explain_value, error.errors())))) from None


def _mark_origins(scorer: Any, written: Any) -> None:
    """Mark, in place, the private values that were written as references, such as ${oc.env:KEY}."""
    if not isinstance(scorer, dict):
        return
    marked = secrets.with_origins(scorer, written)
    scorer |= {key: marked[key] for key in MAY_HOLD_SECRETS if scorer.get(key) is not None}
    for number, member in enumerate(scorer["members"] if isinstance(scorer.get("members"), list) else ()):
        members = written["members"] if isinstance(written, dict) else written
        _mark_origins(member, members[number] if isinstance(members, list) else members)


def _completed(metric: Row) -> Row:
    """Hydra gives a metric only the keys that were typed, or that its entry has. The rest are gold's defaults."""
    defaults = _defaults("keys/scorer")
    for part in ("model", "tokenizer", "template"):
        defaults[part] = _defaults(f"keys/{part}") | defaults.get(part, {})
    if "name" not in (metric.get("template") or {}):
        defaults["template"] |= _defaults("template/pair")
    is_nested = {
        key for key, value in defaults.items() if isinstance(value, dict) and isinstance(metric.get(key), dict)
    }
    return defaults | metric | {key: defaults[key] | metric[key] for key in is_nested}


def _defaults(name: str) -> Row:
    found: Any = OmegaConf.to_container(OmegaConf.load(CONF / f"{name}.yaml"))
    return {key: value for key, value in found.items() if key != "defaults"}


def _without_secrets(override: str) -> str:
    key, name = override.partition("=")[0], key_of(override)
    if key == override or not re.fullmatch(_PRIVATE, name):
        return override
    if secrets.HIDDEN in override:  # by an earlier job of this process
        return override
    parsed = OverridesParser.create().parse_overrides([override])[0]
    if parsed.is_choice_sweep():
        values = (_without_secrets(f"{key}={each}").partition("=")[2] for each in parsed.sweep_string_iterator())
        return f"{key}={','.join(values)}"
    if parsed.is_sweep_override() or (shown := secrets.shown_as_typed(name, parsed.value())) == parsed.value():
        return override
    return f"{key}={shown if isinstance(shown, str) else json.dumps(shown)}"


def _without_secret_values(message: str, overrides: Iterable[str]) -> str:
    """Hydra quotes an override that it can't parse. Neither can we, so the whole value is hidden."""
    for override in overrides:
        key, equals, _ = override.lstrip("+~").partition("=")
        if equals and (secrets.may_be_secret(key) or (re.fullmatch(_PRIVATE, key) and re.search(r"\{|://", override))):
            message = message.replace(override, f"{override.partition('=')[0]}=…")
            message = re.sub(rf"{re.escape(key)}=(?!…).*", lambda found: f"{found[0].partition('=')[0]}=…", message)
    return message


def _secret_warnings(config: Config) -> Iterator[Row]:
    served: dict[str, Calling] = {"sampling": config.sampling} if isinstance(config.sampling, Calling) else {}
    for role, settings in (config.called | served).items():
        if names := secrets.in_the_clear(settings.private):
            keys = [f"{role}.{name}" for name in names]
            example = keys[0] if re.fullmatch(r"(arguments\.)?[\w-]+", names[0]) else f"{role}.arguments.NAME"
            example = f"+{example}" if ".arguments." in example else example
            message = (
                f"A secret is written out in {', '.join(keys)}, and Hydra has saved it in the run folder's .hydra/ (in "
                "a sweep, in multirun.yaml too). Put it in an environment variable, and refer to that where the value "
                f"stood, as in '{example}=${{oc.env:VARIABLE}}'. If it is no secret, rename the argument: a new "
                "value of a secret reuses the stored scores."
            )
            yield {"code": "secret", "message": message}


def _swept_keys(job: Any) -> list[str]:
    """A job sees only its own values. The sweep as it was typed is in the file that Hydra's sweeper leaves."""
    file = Path(job.sweep.dir, "multirun.yaml")
    if not file.is_file():
        return []
    whole: Any = OmegaConf.to_container(OmegaConf.load(file).hydra)
    lines = [f"{key}={values}" for key, values in (whole["sweeper"].get("params") or {}).items()]
    parsed = OverridesParser.create().parse_overrides([*lines, *whole["overrides"]["task"]])
    return [key for key, last in {item.get_key_element(): item for item in parsed}.items() if last.is_sweep_override()]


def _chosen_template_keys(composed: DictConfig, overrides: tuple[str, ...]) -> dict[str, set[str]]:
    """Per role: every key if a template was typed or a config file picked another, else just the keys typed."""
    typed_keys = set(map(key_of, overrides))
    chosen = {}
    of_metrics = {f"metrics.{name}": (f"metrics.{name}.template", "pair") for name in composed.metrics}
    for role, (key, default) in (_DEFAULT_TEMPLATES | of_metrics).items():
        name = OmegaConf.select(composed, f"{key}.name", default=default)
        whole = name != "auto" and (key in typed_keys or name != default)
        typed_parts = {
            each.removeprefix(f"{key}.").partition(".")[0] for each in typed_keys if each.startswith(f"{key}.")
        }
        chosen[role] = {part for part in Template.model_fields if whole or part in typed_parts}
    return chosen


def _explain_value(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return _unknown_key(key)
    message = problem["msg"].removeprefix("Value error, ")
    may_hold_secret = isinstance(problem["input"], dict) or {*MAY_HOLD_SECRETS, "members"} & set(problem["loc"])
    if may_hold_secret:
        return f"{key}: {message}." if key else f"{message}."
    return f"{key}={problem['input']}: {message}."


def _explain_composition(error: Exception) -> str:
    text = str(error).partition("Config search path:")[0].strip()
    if unknown := re.match(r"Could not override '([^']+)'", text):
        return _unknown_key(unknown[1])
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {first_line(error)}"
    if isinstance(error, OverrideParseException):
        return f"can't read {error.override}. Write KEY=VALUE, and quote odd characters: \"KEY='<|x|>'\""
    return text


def _unknown_key(key: str) -> str:
    method_keys = {name: list(_keys(kind, "method.")) for name, kind in METHODS.items()}
    if owners := [name for name, keys in method_keys.items() if key in keys]:
        return f"{key} is not a setting of the chosen method. It belongs to method={' or '.join(owners)}."
    if re.fullmatch(
        r"((gold\.|proxy\.)?template\.arguments|(gold|proxy|method|sampling)\.arguments|trainer\.deepspeed|metrics)\..+",
        key,
    ):
        return f"{key} is a new key. Add it with a plus: +{key}=…"
    known = ["experiment", *_keys(Config)]
    close = difflib.get_close_matches(key, known, n=1)
    return f"{key} is not a setting. " + (f"Did you mean {close[0]}?" if close else "overopt --help lists them.")


def _keys(kind: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield prefix + (field.alias or name)
        for option in get_args(field.annotation) or [field.annotation]:
            if isinstance(option, type) and issubclass(option, Settings):
                yield from _keys(option, f"{prefix}{name}.")
