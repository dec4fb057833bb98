"""Finding a model or tokenizer, on disk or on the hub, without loading it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from overopt.base.errors import HubError, UserError, first_line
from overopt.base.files import Row, read_json, typed_path
from overopt.base.settings import Filled, Settings
from overopt.base.stamps import Stamps, changed, files_digest, stamps

ADAPTER_CONFIG = "adapter_config.json"

_SAFE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# What a job may go on writing beside a model, and no loader reads.
_NEVER_LOADED = re.compile(
    r"^\.|^events\.out\.|\.(log(\.\d+)?|out|err|md|[ct]sv|jsonl|png|jpe?g|svg|pdf|html|ipynb)$"
    r"|^(?!.*(config|index|token|vocab|merges|template|tekken|overopt|model_sum)).*\.(txt|json)$"
)


class ModelSettings(Settings):
    path: Filled
    revision: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False


@contextmanager
def without_downloads() -> Iterator[None]:
    """Only what the hub's cache holds already is found."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@dataclass(frozen=True)
class Source:
    """A folder, or a hub repository pinned to one commit."""

    setting: str  # the key to name in errors
    path: str
    commit: str | None
    trust_remote_code: bool
    allow_pickle: bool
    config: Row
    found: Stamps | None = field(default=None, compare=False, repr=False)  # a folder's files, before any was read

    @cached_property
    def identity(self) -> str:
        if self.commit:
            return self.commit
        try:
            return files_digest(Path(self.path), Path(self.path).iterdir())
        finally:
            self.check_unchanged()

    @property
    def loadable_identity(self) -> str:
        """Like `identity`, but without the logs and notes beside the model. Stage keys use `identity`."""
        return self.commit or files_digest(Path(self.path), _loadable(Path(self.path), self.setting))

    def check_unchanged(self) -> None:
        if self.found is not None and (file := changed(self.found, _loadable(Path(self.path), self.setting))):
            raise UserError(
                f"{self.setting}: {file} has changed since this run began, so the run stops rather than mix two "
                "models.\nRepeat the command to use the folder as it is now, or name a copy that nothing writes to."
            )

    def check_weights(self) -> None:
        """Refuse a folder without safetensors weights now, and not only when the model is loaded."""
        if self.commit is None and not self.allow_pickle and not any(Path(self.path).glob("*.safetensors")):
            raise UserError(f"{self.setting}: {self.path} has no safetensors weights.\n{self._pickle_hint}")

    def weights_file(self) -> str:
        """The name of the file that holds the weights or lists their shards. Nothing is downloaded."""
        for name in _ADAPTER_WEIGHTS if "peft_type" in self.config else _SAFE_WEIGHTS + _PICKLED_WEIGHTS:
            if self._has(name):
                if "safetensors" not in name and not self.allow_pickle:
                    raise UserError(f"{self.setting}: {self.path} has no safetensors weights.\n{self._pickle_hint}")
                return name
        raise (HubError if self.commit else UserError)(
            f"{self.setting}: found no weights in {self.path}.\n"
            + ("Check the connection." if self.commit else "Name a folder written by save_pretrained.")
        )

    def _has(self, name: str) -> bool:
        if self.commit is None:
            return Path(self.path, name).is_file()
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import DryRunError, EntryNotFoundError

        try:
            hf_hub_download(self.path, name, revision=self.commit, dry_run=True)
        except (EntryNotFoundError, DryRunError):
            return False
        return True

    @property
    def _pickle_hint(self) -> str:
        key = self.setting.removesuffix(".path")
        return f"If it has only pickled (.bin) weights that you trust, set {key}.allow_pickle=true."

    def optional_file(self, name: str) -> Path | None:
        if self.commit is None:
            return path if (path := Path(self.path, name)).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.path, name, revision=self.commit))
        except EntryNotFoundError:
            return None

    def load(self, auto_class: Any, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(
                self.path, revision=self.commit, trust_remote_code=self.trust_remote_code, **options
            )
        except Exception as error:  # each file format and backend raises a type of its own
            role = self.setting.removesuffix(".path")
            hint = "Check that it is a complete transformers folder or repository."
            if "trust_remote_code" in str(error):
                hint = f"It brings its own code. If you trust it, set {role}.trust_remote_code=true."
            elif "no file named" in str(error) or "not appear to have a file" in str(error):
                hint = self._pickle_hint
            kind = HubError if self.commit else UserError
            raise kind(f"{self.setting}: can't load {self.path}: {first_line(error)}\n{hint}") from error


def locate(model: ModelSettings, setting: str, marker: str = "config.json") -> Source:
    """`marker` is the JSON file that such a folder or repository must have."""
    folder = typed_path(model.path)
    if folder.is_dir():
        folder = folder.resolve()
        path, commit, file, found = str(folder), None, folder / marker, _loadable(folder, setting)
    else:
        file = _download(model, setting, marker)
        path, commit, found = model.path, file.parent.name, None
    try:
        config = read_json(file)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{setting}: {model.path} has no readable {marker}. Name a folder written by save_pretrained."
        ) from error
    return Source(setting, path, commit, model.trust_remote_code, model.allow_pickle, config, found)


def locate_model_or_adapter(model: ModelSettings, setting: str) -> Source:
    """Some trainers put the config of the model under an adapter beside it, without that model's weights."""
    folder = typed_path(model.path)
    if folder.is_dir():
        is_whole = any((folder / name).is_file() for name in _SAFE_WEIGHTS + _PICKLED_WEIGHTS)
        is_adapter = (folder / ADAPTER_CONFIG).is_file() and not is_whole
        return locate(model, setting, ADAPTER_CONFIG if is_adapter else "config.json")
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return locate(model, setting)
    except HubError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return locate(model, setting, ADAPTER_CONFIG)
        raise


def _loadable(folder: Path, setting: str) -> Stamps:
    try:
        return stamps(path for path in folder.iterdir() if not _NEVER_LOADED.search(path.name))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UserError(f"{setting}: {error}. Check the folder's permissions.") from error


def _download(model: ModelSettings, setting: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model.path, name, revision=model.revision))
    except (OSError, ValueError) as error:
        at = f" at revision {model.revision}" if model.revision else ""
        raise (HubError if isinstance(error, OSError) else UserError)(  # else it can't be a name on the hub
            f"{setting}: {model.path!r} is not a folder, and the Hugging Face hub gave no such model{at}.\n"
            "Check the spelling and the connection. For a private or gated model, run `hf auth login`."
        ) from error
