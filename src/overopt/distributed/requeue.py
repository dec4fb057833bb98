"""Preemption and time limits under submitit: the job saves its state first, and is then queued again.

Left to itself, submitit ignores SIGTERM, and on its warning signal requeues at once, with nothing saved.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from overopt.base import ranks
from overopt.base.errors import UserError, first_line
from overopt.base.process import STOPPED, on_sigterm, was_terminated


def warning_signal() -> signal.Signals:
    """Slurm sends it some time before the limit, to every process of the job."""
    return signal.Signals[f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"]


@contextmanager
def requeued_if_stopped() -> Iterator[None]:
    """A stopped job exits without a result, so the command that submitted it goes on waiting for one."""
    from submitit.core.utils import UncompletedJobError

    is_stopping = False

    def interrupt_once() -> None:
        nonlocal is_stopping
        if not is_stopping:  # preemption may send both signals
            is_stopping = True
            raise KeyboardInterrupt

    def heed_warning(*_: object) -> None:
        os.write(2, b"\nThe job is about to be stopped, so it saves its state.\n")  # `print` may be in use
        signal.raise_signal(signal.SIGTERM)

    requeue = signal.signal(warning_signal(), heed_warning)
    assert callable(requeue)
    try:
        with on_sigterm(interrupt_once):
            yield
    except (KeyboardInterrupt, Exception) as error:  # the signal may also have ended a process that the job relies on
        if not was_terminated():
            if isinstance(error, KeyboardInterrupt):
                raise UserError("the job was interrupted. The same command goes on from its saved state.") from None
            raise
        if not ranks.is_main():
            sys.exit(0)  # after any other code, Slurm would kill rank 0 before it has requeued the job
        try:
            if os.environ.get("SUBMITIT_EXECUTOR") != "slurm" or may_return(_described_job()):
                requeue(warning_signal(), None)  # submitit's handler, which counts the timeouts and exits
        except UncompletedJobError:
            raise UserError(
                "the job was stopped more often than hydra.launcher.max_num_timeout allows. Raise that or "
                "hydra.launcher.timeout_min. The same command goes on from the last saved state."
            ) from None
        except (OSError, subprocess.SubprocessError) as problem:
            print(f"The job could not requeue itself: {first_line(problem)}", file=sys.stderr)
        print("Stopped. Unless Slurm requeues the job, the same command goes on from its saved state.", file=sys.stderr)
        sys.exit(STOPPED)


def may_return(described: str) -> bool:
    """Whether to requeue the job that `scontrol show job` has described.

    `scancel` sends the same SIGTERM as preemption, and `scontrol requeue` would bring a cancelled job back.
    A job that Slurm is ending shows as COMPLETING, whatever the reason. One that Slurm requeues needs no help.
    """
    job = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", described)))  # the first of each name counts
    if job.get("JobState") == "RUNNING" or job.get("Reason") == "TimeLimit":
        return True
    preempted, ended = job.get("PreemptTime", ""), job.get("EndTime", "")
    return preempted.isdigit() and ended.isdigit() and abs(int(ended) - int(preempted)) <= 1  # later: maybe by its user


def _described_job() -> str:
    found = os.environ
    job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}" if "SLURM_ARRAY_JOB_ID" in found else "{SLURM_JOB_ID}"
    command = ["scontrol", "show", "job", job.format_map(found)]
    return subprocess.check_output(command, env={**found, "SLURM_TIME_FORMAT": "%s"}, text=True, timeout=60)
