"""A node of another launcher, without any model: `python -m node FOLDER PATIENCE FATE`."""

import ctypes
import logging
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.base.process import prepare_process
from overopt.distributed.launch import launch
from overopt.distributed.places import given_place
from overopt.distributed.team import joined


def work(fate, node, folder, log):
    """A rank meets its fate while the other is in a collective."""
    import torch

    ranks.gather(None)
    if fate == "slow":  # it holds the GIL until the other rank has said that it waits
        while "still at work" not in (folder / f"{1 - ranks.index()}.log").read_text():
            ctypes.PyDLL(None).sleep(1)
        ranks.gather(None)
    elif fate == "fails":
        raise ValueError("a bug")
    elif fate.startswith(("node", "rank")):
        whom, _, name = fate.partition("-")
        os.kill(node if whom == "node" else os.getpid(), signal.Signals[name])
        time.sleep(600)
    else:
        ranks.gather(None) if fate == "waits" else torch.distributed.all_reduce(torch.ones(1))


def main(folder, patience, fate):
    from node import work  # by a name that the rank can import

    prepare_process()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    try:
        with joined(given_place(), folder, patience):
            if fate == "refuses":
                raise UserError("no such file")
            time.sleep(600 * (fate == "plans"))
            launch(partial(work, fate, os.getpid(), folder), 2, print, patience)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
