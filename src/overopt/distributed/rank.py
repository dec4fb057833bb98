"""The program that each launched rank runs."""

import logging
import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.base.files import Row, append_jsonl
from overopt.base.process import STOPPED, interrupt, on_sigterm, prepare_process
from overopt.distributed.launch import EVENTS, RENDEZVOUS, RESULT


def _end_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _work(packed: bytes, folder: Path, rank: int) -> None:
    def log(section: str, row: Row) -> None:
        append_jsonl(folder / EVENTS, [{"section": section, "row": row}])

    ranks.take_place(rank, int(os.environ["WORLD_SIZE"]))
    ranks.connect((folder / RENDEZVOUS).as_uri())
    places, work = pickle.loads(packed)
    sys.path += [place for place in places if place not in sys.path]
    result = pickle.loads(work)(log)
    if ranks.is_main():
        (folder / RESULT).write_bytes(pickle.dumps(result))
    ranks.gather(None)


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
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
        with on_sigterm(interrupt):
            _work(packed, folder, rank)
    except KeyboardInterrupt:
        code = STOPPED
    except Exception as error:
        draft = folder / f"{rank}.draft"
        draft.write_text(str(error) if isinstance(error, UserError) else traceback.format_exc(), encoding="utf-8")
        draft.rename(folder / f"{rank}.error")
        code = 1
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait on a process group whose peers may be gone


if __name__ == "__main__":
    main()
