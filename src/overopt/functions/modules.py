"""Importing a user's function, and telling whether it is the same as in an earlier run."""

import hashlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import psutil

from overopt.base.console import note
from overopt.base.files import typed_path

# Digests of the source of dpo, ipo and slic. While one is unchanged, its keys use the digest of the first release's
# losses.py, so that other edits to that file don't rebuild its results.
_RELEASED_LOSSES = ("a97d5fbcc8b0587e", "20604fd4f60fd6ba", "b25884c5852d8d39")
_RELEASED_FILE = "2aa4a12ba639cc8b6b92a4b489373beed36af3c9bd7b4aca0bf9dc6be45ad859"
_DEEPEST = 4  # how far `label` follows the functions and values that a function uses

_as_imported: dict[Path, str] = {}  # the digest of each file at the time when `imported` ran it
_specs: dict[Path, ModuleSpec | None] = {}
_noted: set[Path] = set()


class _FromSource(SourceFileLoader):
    """It notes the very bytes that it runs. Python's cached bytecode can miss an edit made within a second."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        self.digest = hashlib.sha256(source).hexdigest()
        return self.source_to_code(source, self.path)


class _UsersModules:
    """An import finder that loads every module with `_FromSource`, except those of installed libraries."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            is_installed = "-packages" in spec.origin or spec.origin.startswith(sysconfig.get_path("stdlib"))
            spec.loader = spec.loader if is_installed else _FromSource(name, spec.origin)
        return spec


@contextmanager
def beside_its_files(target: str) -> Iterator[None]:
    """Add the function's folder and the working directory to `sys.path`, at its end so that they hide no library."""
    file = _named_file(target)
    added = {str(folder) for folder in (file and file.parent, Path.cwd()) if folder}.difference(sys.path)
    sys.path += sorted(added, key=lambda folder: folder == str(Path.cwd()))
    try:
        yield
    finally:
        for folder in added:
            with suppress(ValueError):
                sys.path.remove(folder)


def is_target(text: str) -> bool:
    """Whether it names a function, where it might also name a model."""
    is_dotted = re.fullmatch(r"[^\W\d]\w*([.:][^\W\d]\w*)+", text) and not Path(text).exists()
    return bool(is_dotted or _named_file(text))


def without_folder(target: str) -> str:
    return f"{file.name}:{target.rpartition(':')[2]}" if (file := _named_file(target)) else target


def imported(target: str) -> Any:
    known = set(sys.modules)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _UsersModules)
    try:
        with beside_its_files(target):
            if (own := _named_file(target)) and _module_name(own) not in known:
                _run_file(own)
            found = pkgutil.resolve_name(_dotted(target))
    finally:
        sys.meta_path.remove(_UsersModules)
    for name, file in _files(target, found):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if _specs.get(file, spec) is not spec:  # it was reloaded, from whatever the file held then
            _as_imported.pop(file, None)
        _specs[file] = spec
        if isinstance(loader := getattr(sys.modules.get(name), "__loader__", None), _FromSource):
            _as_imported[file] = loader.digest
        # Our own files may have been installed after the process began, so their age tells nothing.
        elif name not in known or (name.partition(".")[0] == "overopt" and file not in _as_imported):
            _as_imported[file] = _digest(file)
        elif file not in _as_imported and (digest := _digest(file)) and _is_older_than_process(file):
            _as_imported[file] = digest
    return found


def running(target: str, function: Callable[..., Any]) -> list[str | None]:
    """The digests of the files that name and define it, as they were imported. None where that isn't known."""
    return [_as_imported.get(file) for _, file in _files(target, function)]


def digests(target: str, function: Callable[..., Any]) -> list[str] | None:
    """For a key. None if the files may not hold the code that is running."""
    found = []
    for module, file in _files(target, function):
        if module == "overopt.losses" and _short(inspect.getsource(function)) in _RELEASED_LOSSES:
            found.append(_RELEASED_FILE)
        elif (digest := _digest(file)) and digest == _as_imported.get(file):
            found.append(digest)
        else:  # a notebook may have reloaded parts of it, so even the digest at its import can't stand for it
            if file not in _noted:
                _noted.add(file)
                note(
                    f"warning: {file} may have changed since Python imported it. {target} runs as it was imported, "
                    "and no other run shares its results. Restart Python to read the file again."
                )
            return None
    return None if target.startswith("__main__") else found  # a notebook's functions have no file


def label(function: Callable[..., Any]) -> str:
    """A name under which reports keep different lambdas apart. It can miss a difference, so no key relies on it."""
    name = re.sub(r"\W", "", str(getattr(function, "__name__", type(function).__name__)))
    return f"<{name} {_short(repr(_outline(function, _DEEPEST)))[:6]}>"


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, Path | re.Pattern):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return hashlib.sha256(value.tobytes()).hexdigest()
    inner: Any = ()
    if isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, set | frozenset):
        inner = sorted(value, key=repr)
    elif isinstance(value, dict):
        inner = [part for item in value.items() for part in item]
    elif isinstance(value, CodeType):
        return [value.co_code, value.co_names, _outline(value.co_consts, depth + 1)]
    elif isinstance(value, partial):
        inner = [value.func, *value.args, value.keywords]
    elif inspect.ismethod(value):
        inner = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        with suppress(ValueError):  # a variable that isn't set yet
            used += [cell.cell_contents for cell in value.__closure__ or ()]
        inner = [value.__code__, value.__defaults__, value.__kwdefaults__, *used]
    elif not inspect.ismodule(value) and not inspect.isclass(value):
        inner = [getattr(value, "__dict__", None), type(value).__call__]
    return [type(value).__name__, *(_outline(each, depth - 1) for each in (inner if depth else ()))]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]


def _named_file(target: str) -> Path | None:
    file = target.rpartition(":")[0]
    return typed_path(file).resolve() if file.endswith(".py") else None


def _module_name(file: Path) -> str:
    """From the whole path, since a file's name may be that of another reward.py or of a library."""
    return f"file_{_short(str(file))}"


def _dotted(target: str) -> str:
    return f"{_module_name(file)}:{target.rpartition(':')[2]}" if (file := _named_file(target)) else target


def _run_file(file: Path) -> None:
    loader = _FromSource(_module_name(file), str(file))
    spec = importlib.util.spec_from_file_location(loader.name, file, loader=loader)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise


def _files(target: str, function: Any) -> list[tuple[str, Path]]:
    parts = _dotted(target).replace(":", ".").split(".")
    modules = [sys.modules.get(".".join(parts[:end])) for end in range(1, len(parts))]
    named = next(filter(None, reversed(modules)), None)
    defining = inspect.getmodule(inspect.unwrap(function.func if isinstance(function, partial) else function))
    files = ((module, getattr(module, "__file__", None)) for module in (named, defining))
    return [(module.__name__, Path(file)) for module, file in files if module and file]


def _is_older_than_process(file: Path) -> bool:
    """An old file that was moved here keeps its time of writing, but not its time of change."""
    status = file.stat()
    return max(status.st_mtime, status.st_ctime) < psutil.Process().create_time()


def _digest(file: Path) -> str:
    """Empty if it is gone, as it is for a moment when some editors save."""
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except FileNotFoundError:
        return ""


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
