"""What every overopt process sets up first, whether the user or the launcher started it."""

import ctypes
import gc
import logging
import os
import platform
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_process() -> None:
    # transformers reports a new reward head as an alarm. Loading checks for missing weights itself.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("WANDB_SILENT", "true")
    # DeepSpeed, which transformers also imports to save a model, warns of running on a CPU. That is no fault.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # of its use of torch
    gc.set_threshold(100_000)  # or a tenth of the time that importing takes goes into collections
    tune_allocator()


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
