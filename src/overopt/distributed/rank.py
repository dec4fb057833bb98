"""The program that each launched rank runs."""

import json
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import nullcontext
from pathlib import Path

from overopt.base import ranks
from overopt.base.errors import UserError, first_line
from overopt.base.files import Row, append_jsonl
from overopt.base.process import STOPPED, interrupt, on_sigterm, prepare_process
from overopt.distributed.launch import ADDRESS, EVENTS, RENDEZVOUS, RESULT
from overopt.distributed.requeue import warning_signal
from overopt.distributed.team import Address, stores
from overopt.distributed.waits import pulse_writer


def _end_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _connect(folder: Path, rank: int) -> None:
    ranks.take_place(rank, int(os.environ["WORLD_SIZE"]))
    ranks.count_meetings(pulse_writer(folder, rank))
    if address := os.environ.get(ADDRESS):
        store = Address(*json.loads(address)).open()
    else:
        store = stores().FileStore(str(folder / RENDEZVOUS), ranks.count())
    store.set_timeout(ranks.TIMEOUT)
    ranks.connect(store)


def _work(packed: bytes, folder: Path, rank: int) -> None:
    def log(section: str, row: Row) -> None:
        append_jsonl(folder / EVENTS, [{"section": section, "row": row}])

    _connect(folder, rank)
    places, logs, work = pickle.loads(packed)
    for file, formatter in logs:
        logging.root.addHandler(handler := logging.FileHandler(file, encoding="utf-8"))
        handler.setFormatter(formatter)
    sys.path += [place for place in places if place not in sys.path]
    result = pickle.loads(work)(log)
    if ranks.is_main() or ADDRESS in os.environ:
        (folder / RESULT).write_bytes(pickle.dumps(result))
    ranks.gather(None)


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    if "SUBMITIT_EXECUTOR" in os.environ:
        signal.signal(warning_signal(), signal.SIG_IGN)  # the launcher gets it too, and passes on SIGTERM
    try:
        packed = pickle.load(sys.stdin.buffer)  # unpacked later, since that imports the model libraries
    except (EOFError, pickle.UnpicklingError):  # the launcher was killed
        sys.exit(1)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    prepare_process()
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("overopt").setLevel(logging.INFO)
    code = 0
    try:
        # Only the main rank has anything to clean up. The others may be waiting for it, where no handler would run.
        with nullcontext() if rank else on_sigterm(interrupt):
            _work(packed, folder, rank)
    except KeyboardInterrupt:
        code = STOPPED
    except Exception as error:
        draft = folder / f"{rank}.draft"
        unforeseen = f"{type(error).__name__}: {first_line(error)}\n{traceback.format_exc()}"
        draft.write_text(str(error) if isinstance(error, UserError) else unforeseen, encoding="utf-8")
        draft.rename(folder / f"{rank}.error")
        code = 1
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait on a process group whose peers may be gone


if __name__ == "__main__":
    main()
