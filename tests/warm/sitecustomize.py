"""Hands a starting `python -m overopt`, or one of its ranks, to `server.py`, which has the libraries imported.

Python runs this file at start-up, since conftest.py puts its folder on PYTHONPATH. The started process stays as a
stand-in: it passes signals on, ends as the program ended, and takes the program with it if it is killed. A process
starts in the ordinary way if it has Python options such as -X importtime, another PYTHONPATH or no WARM_SERVERS, or if
it differs from the server in a variable that libraries read when they are imported.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

PROGRAMS = ("overopt", "overopt.distributed.rank", "submitit.core._submit", "torch.distributed.run", "node")
READ_ON_IMPORT = ("HF_", "HOME", "XDG_", "LANG", "LC_", "MPL", "PYTHONUTF8", "PYTHONIO", "PYTHONHASH")


def hand_over(folder, arguments):
    differences = json.loads(Path(folder, "environment.json").read_text()).items() ^ dict(os.environ).items()
    if any(name.startswith(READ_ON_IMPORT) for name, _ in differences):
        return
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    server = socket.socket(socket.AF_UNIX)
    server.connect(f"{folder}/{rank % 2}")  # two ranks hash their strings differently, as fresh processes do
    socket.send_fds(server, [b"."], [0, 1, 2])
    start = {"arguments": arguments, "environment": dict(os.environ), "path": [str(Path.cwd()), *sys.path]}
    server.sendall(json.dumps(start).encode() + b"\n")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: server.sendall(bytes([number])))
    code = int(server.recv(16))
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


_arguments = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
if os.environ.get("WARM_SERVERS") and _arguments[:2] in [["-m", program] for program in PROGRAMS]:
    try:
        hand_over(os.environ["WARM_SERVERS"], _arguments[1:])
    except Exception as error:  # Python would print it, and then run the program a second time
        print(f"The warm server failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(70)
