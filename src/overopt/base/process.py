"""What the command and its ranks set up in their own processes, and how a process is asked to stop."""

import codecs
import ctypes
import gc
import io
import locale
import logging
import os
import platform
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

STOPPED = 130  # the exit code, as after Ctrl-C

_is_ours = False  # False where overopt is a library in the user's process, which it must leave as it is
_was_terminated = False


def prepare_process() -> None:
    global _is_ours
    _is_ours = True
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns of a lost peer with a page of C++ frames
    logging.getLogger("DeepSpeed").addFilter(is_deepspeed_error)
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # of its use of torch
    gc.set_threshold(100_000)  # or a tenth of the time that importing takes goes into collections
    tune_allocator()
    _write_any_text()


def import_as_guest(name: str) -> ModuleType:
    """Import without changing Python's global random state. Importing rich, as we and transformers do, would."""
    state = random.getstate()
    try:
        return import_module(name)
    finally:
        random.setstate(state)


def is_deepspeed_error(record: logging.LogRecord) -> bool:
    """DeepSpeed, which transformers also imports to save a model, warns of running on a CPU. That is no fault."""
    return record.levelno >= logging.ERROR


def collect_garbage() -> None:
    gc.collect()
    if _is_ours:
        gc.freeze()  # or each collection would walk through all that the libraries have imported


def read_any_arguments() -> None:
    """How arguments and paths are decoded is fixed when Python starts, so under the C locale it must start again."""
    if sys.getfilesystemencoding() == "ascii" and not "".join(sys.argv).isascii():
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _write_any_text() -> None:
    """Keep output from failing on any character. The C locale, usual in containers, is treated as UTF-8."""
    if codecs.lookup(locale.getencoding()).name == "ascii":
        os.environ["PYTHONUTF8"] = "1"  # for the processes that this one starts
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")  # for files that libraries open
    logs = [handler.stream for handler in logging.root.handlers if isinstance(handler, logging.FileHandler)]
    for stream in (sys.stdout, sys.stderr, *logs):
        if isinstance(stream, io.TextIOWrapper) and (name := codecs.lookup(stream.encoding).name) != "utf-8":
            stream.reconfigure(encoding="utf-8" if name == "ascii" else name, errors="backslashreplace")


def tune_allocator() -> None:
    """Avoid page faults, which otherwise outweigh the arithmetic on the logits. Call it before the first tensor.

    Freed tensors of up to 32 MB are kept for reuse. Larger ones would fragment the heap, so that memory grew with
    every batch: they are mapped afresh, in huge pages.
    """
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def on_sigterm(respond: Callable[[], object]) -> Iterator[None]:
    """Only the main thread gets signals. A handler that wasn't set from Python stays, since it can't be put back."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is None:
        yield
        return

    def handle(*_: object) -> None:
        global _was_terminated
        _was_terminated = True
        respond()

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def was_terminated() -> bool:
    """Whether any `on_sigterm` has had its signal."""
    return _was_terminated


def interrupt() -> None:
    """Clean up as after Ctrl-C."""
    raise KeyboardInterrupt
