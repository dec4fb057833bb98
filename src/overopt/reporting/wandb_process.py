"""W&B's client in a process of its own, one for each run, and both ends of the pipes to it.

The client's calls can block for ever, it keeps a dead service for the next run, and it waits for that service when
Python exits. Only a process can be rid of all that. Each line on the pipes is one JSON value.
"""

import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import psutil

from overopt.base.errors import UserError, first_line
from overopt.base.files import Row
from overopt.functions.secrets import scrubbed

GO_ON = "go on"  # the answer to its first reply, with which the time for a start begins
_ORPHAN_SECONDS = 10  # how long it may go on writing after the run's process was killed
_NOT_PASSED_ON = ("WANDB_SERVICE", "WANDB_MODE", "WANDB_FINISH_TIMEOUT")  # it has its own service; we read the others
_WITH_WARNINGS = {"WANDB_SILENT": "false", "WANDB_SHOW_WARNINGS": "true", "WANDB_SHOW_ERRORS": "true"}


class WandbFailure(Exception):
    """Its text is the reason, as a clause."""


class WandbProcess:
    """Sending never waits, and receiving waits only as long as it is told to."""

    def __init__(self, request: Row) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=environment | _WITH_WARNINGS | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C goes to the run alone
            )
        except OSError as error:
            raise WandbFailure(first_line(error)) from error
        self._calls: SimpleQueue[bytes | None] = SimpleQueue()
        self._replies: SimpleQueue[Row] = SimpleQueue()
        for work in (self._write, self._read):
            Thread(target=work, daemon=True).start()
        self.send(request | {"arguments": sys.argv, "parent": os.getpid()})

    def send(self, message: Any) -> None:
        self._calls.put(json.dumps(message, default=str).encode() + b"\n")

    def receive(self, seconds: float) -> Row:
        try:
            reply = self._replies.get(timeout=seconds)
        except Empty:
            raise WandbFailure(f"it gave no answer within {seconds:g} seconds") from None
        if "refused" in reply:
            raise UserError(f"W&B refuses its settings: {reply['refused']}\nCheck wandb.* and the WANDB_* variables.")
        if "failed" in reply:
            raise WandbFailure(reply["failed"])
        return reply

    def check(self) -> None:
        """Between the start and the end of a run, it speaks only to say that it failed."""
        if not self._replies.empty():
            self.receive(0)

    def finish(self, exit_code: int, seconds: float) -> None:
        self.send(["finish", exit_code])
        self.receive(seconds)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)  # it removes its temporary files

    def close(self) -> None:
        if self._process.poll() is None:
            _kill_children(self._process.pid)
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # as in a read from a lost file system
                self._process.wait(2)
        self._calls.put(None)

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while line := self._calls.get():
                pipe.write(line)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with suppress(OSError, ValueError), self._process.stdout as pipe:
            for line in pipe:
                if line.startswith(b'{"'):  # a start-up hook of Python may print too
                    self._replies.put(json.loads(line))
        self._replies.put({"failed": "its process ended"})


def _kill_children(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _main() -> None:
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2"):  # a scheduler signals all of a job, and the run is to end this one
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    replies = os.dup(1)
    os.dup2(2, 1)
    sys.stderr = said = io.StringIO()  # some of its failures the client only prints
    messages: SimpleQueue[Any] = SimpleQueue()
    listener = Thread(target=_listen, args=[messages], daemon=True)
    listener.start()

    def reply(**fields: Any) -> None:
        with suppress(OSError):
            os.write(replies, json.dumps(fields).encode() + b"\n")

    try:
        _serve(messages.get, reply, said)
    except Exception as error:
        reply(failed=_clause(first_line(error)))
        listener.join()  # it stays, so that its service can be found and ended with it


def _listen(messages: SimpleQueue[Any]) -> None:
    with suppress(ValueError), os.fdopen(0, "rb") as pipe:
        for line in pipe:
            messages.put(json.loads(line))
    messages.put(["finish", 1])
    time.sleep(_ORPHAN_SECONDS)
    _kill_children(os.getpid())
    os._exit(1)


def _serve(receive: Callable[[], Any], reply: Callable[..., None], said: io.StringIO) -> None:
    """It replies with the mode that it chose, then with the run that it started, and then that it has finished."""
    request = receive()
    sys.argv[:] = request["arguments"]  # W&B records the command
    import wandb

    init, parent, reason = request["init"], request["parent"], None
    try:
        settings = wandb.Settings(
            project=init["project"],
            console="off",
            program=next(iter(sys.argv), None),
            x_stats_pid=parent,
            stop_on_fatal_error=False,
            stop_fn=lambda: os.kill(parent, signal.SIGINT) if os.getppid() == parent else None,  # the Stop button
        )
        if init["mode"] != "auto":
            settings.mode = init["mode"]
    except (wandb.Error, ValueError) as error:
        return reply(refused=_clause(" ".join(str(error).splitlines()[:3])))
    if init["mode"] == "online":
        os.environ["WANDB_MODE"] = "online"  # or an earlier `wandb offline` would hide the login
    if init["mode"] in ("auto", "online"):
        reason = None if wandb.login(prompt=False, verify=False) else _why_no_login(said.getvalue())
        init["mode"] = "offline" if reason else "online"
    reply(mode=init["mode"], reason=reason)
    if receive() != GO_ON:  # the run's process has ended
        return None
    if request["earlier"] and init["mode"] == "online":
        init |= {"id": request["earlier"], "resume": "allow"}
    run = wandb.init(settings=settings, **init)
    reply(id=run.id, rows=run.step if run.resumed else 0, is_offline=run.offline, files=run.dir, url=run.url)
    calls: dict[str, Callable[..., object]] = {
        "log": run.log,
        "axis": run.define_metric,
        "config": run.config.update,
        "summary": run.summary.update,
        "table": lambda name, columns, rows: run.log({name: wandb.Table(columns, rows)}),
        "image": lambda name, path: run.log({name: wandb.Image(path)}),
    }
    while (message := receive())[0] != "finish":
        calls[message[0]](*message[1:])
    run.finish(exit_code=message[1])
    wandb.teardown()
    if lost := _what_was_lost(said.getvalue(), Path(run.dir).parent / "logs" / "debug-internal.log"):
        return reply(failed=_clause(lost))
    return reply(finished=True)


def _what_was_lost(warnings: str, log: Path) -> str | None:
    """`finish` returns as usual if the server refused data. It warns of rows, and only logs that files were lost."""
    if said := re.search(r"(?m)^wandb: (?:ERROR |WARNING (?=Fatal error))(.+)", warnings):
        return said[1]
    has_lost_files = log.is_file() and re.search(rb'"ERROR","msg":"(runfiles|file ?transfer)', log.read_bytes())
    return "a file could not be uploaded" if has_lost_files else None


def _why_no_login(warnings: str) -> str:
    """In our words, since the client's may quote a file with the key in it."""
    if re.search("WARNING .*netrc", warnings):
        return "your login in .netrc can't be read"
    return "`wandb offline` is in effect" if "offline mode" in warnings else "you are not logged in"


def _clause(text: str) -> str:
    return scrubbed(text, {}).rstrip(". ")


if __name__ == "__main__":
    _main()
