"""Imports the libraries once, and forks a process for each program that `sitecustomize.py` hands over.

Importing torch, transformers and DeepSpeed takes longer than most of the commands under test. Nothing of overopt is
imported here, so each process imports and sets up the product as a fresh one does.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

LIBRARIES = """
    torch torch.distributed.run deepspeed peft scipy.special scipy.optimize hydra pydantic
    matplotlib.figure matplotlib.backends.backend_agg
    transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto
    transformers.models.gpt_neox.modeling_gpt_neox transformers.models.bert.modeling_bert
    deepspeed.runtime.zero.muon.muon_optimizer
"""


@contextmanager
def serving():
    """Two servers, for even and odd ranks. Yields the environment variables that lead a process to them."""
    with TemporaryDirectory() as folder, ExitStack() as servers:
        Path(folder, "environment.json").write_text(json.dumps(dict(os.environ)))
        for name in "01":
            with socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX) as listener:
                start = [sys.executable, __file__, str(listener.fileno())]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [listener.fileno()]}
                servers.enter_context(subprocess.Popen(start, start_new_session=True, **pipes))
        path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        yield {"WARM_SERVERS": folder, "PYTHONPATH": os.pathsep.join(path)}


def wait_for_a_program(listener):
    """The server's input closes when the tests end."""
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        os._exit(0)


def serve(listener):
    """Returns only in a forked process, with its connection to the stand-in."""
    wait_for_a_program(listener)
    gc.disable()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # as the command does before it imports them
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    for library in LIBRARIES.split():
        importlib.import_module(library)
    sys.modules["deepspeed.ops"].__compatible_ops__  # noqa: B018 (a second's look at the CPU, on first use)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        wait_for_a_program(listener)
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def watch(program, connection):
    """Sends the stand-in's signals to the program, and the program's exit code back."""

    def pass_on_signals():
        with suppress(OSError):
            while number := connection.recv(1):
                os.kill(program, number[0])
        with suppress(OSError):
            os.kill(program, signal.SIGKILL)

    threading.Thread(target=pass_on_signals, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    with suppress(OSError):
        connection.sendall(str(code).encode())
    os._exit(0)


def run(connection):
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb", buffering=0) as lines:
        start = json.loads(lines.readline())
    if program := os.fork():
        watch(program, connection)
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(start["environment"])
    os.chdir(start["path"][0])
    sys.path[:], sys.argv[:] = start["path"], start["arguments"]
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    sys.modules.pop(sys.argv[0], None)
    code = 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        code = ending.code or 0
    end(code)


def end(code):
    """As Python does, but without taking the libraries apart, which takes half a second."""
    if not isinstance(code, int):
        print(code, file=sys.stderr)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)


if __name__ == "__main__":
    run(serve(socket.socket(fileno=int(sys.argv[1]))))
