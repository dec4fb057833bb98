"""What `trainer.precision=auto` comes to. It is decided before planning, since it is a part of the stages' keys."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from overopt.algorithms.settings import Online
from overopt.base.console import note
from overopt.base.errors import UserError
from overopt.base.sources import locate_model_or_adapter, without_downloads
from overopt.config import Config
from overopt.models import formats
from overopt.models.settings import ReaderSettings, ScorerSettings

_ASK = "import torch; print(min(torch.cuda.get_device_capability(n)[0] for n in range(torch.cuda.device_count())))"
_FIRST_WITH_BF16 = 8  # Ampere. Older cards only emulate it


def with_precision(config: Config) -> Config:
    with without_downloads() if config.dry_run else nullcontext():
        obstacle = _against_bf16(config)
    precision = "fp32" if obstacle else "bf16"
    note(f"trainer.precision={precision}, since {obstacle or 'the GPU supports it'}")
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"precision": precision})})


def _against_bf16(config: Config) -> str | None:
    import torch

    if not torch.cuda.device_count():
        return "there is no GPU"
    if isinstance(config.method, Online) and config.method.gradient_penalty:
        return "method.gradient_penalty needs it"
    if pythia := next(_pythias(config), None):
        return f"{pythia} is of Pythia's kind, which is wrong in bf16"
    return None if _oldest_gpu() >= _FIRST_WITH_BF16 else "the GPU has no bf16"


def _pythias(config: Config) -> Iterator[str]:
    """Among all models that the settings name, so that the tasks of one study agree, and share their stages."""
    for settings in (config, config.proxy, config.gold, *config.metrics.values()):
        if not isinstance(settings, ReaderSettings):
            continue
        members = getattr(settings, "members", 1)
        paths = [settings.model.path] if isinstance(members, int) else [m for m in members if isinstance(m, str)]
        for path in paths:
            with suppress(UserError):  # if the run needs that model, its plan says what is wrong
                source = locate_model_or_adapter(settings.model.model_copy(update={"path": path}), "model.path")
                if formats.is_adapter(source) and isinstance(settings, ScorerSettings):
                    source = formats.find_base(source, settings.backbone.model_dump(), "backbone.path")
                if source.config.get("model_type") == "gpt_neox":
                    yield path


def _oldest_gpu() -> int:
    """Its major compute capability. Asking starts CUDA, which a process that may launch ranks must leave alone."""
    asked = subprocess.run([sys.executable, "-P", "-c", _ASK], capture_output=True, text=True, check=False)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise UserError(f"trainer.precision=auto: the GPUs don't answer: {cause}\nSet it to fp32 or bf16.")
    return int(asked.stdout.split()[-1])
