"""The program that each launched rank runs."""

import logging
import os
import pickle
import sys
import threading
import traceback
import warnings
from pathlib import Path

from overopt import ranks
from overopt.errors import UserError
from overopt.files import Row, json_line
from overopt.pipeline.launch import EVENTS, RENDEZVOUS, RESULT, WORK
from overopt.pipeline.process import prepare_process


def _end_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _work(folder: Path, rank: int) -> None:
    def log(section: str, row: Row) -> None:
        with (folder / EVENTS).open("a", encoding="utf-8") as events:
            events.write(json_line({"section": section, "row": row}))

    ranks.join(rank, int(os.environ["WORLD_SIZE"]), folder / RENDEZVOUS)
    result = pickle.loads((folder / WORK).read_bytes())(log)
    if ranks.is_main():
        (folder / RESULT).write_bytes(pickle.dumps(result))
    ranks.gather(None)


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    prepare_process()
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger("overopt").setLevel(logging.INFO)
    # DeepSpeed's own use of torch, which the user can do nothing about.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    code = 0
    try:
        _work(folder, rank)
    except Exception as error:
        draft = folder / f"{rank}.draft"
        draft.write_text(str(error) if isinstance(error, UserError) else traceback.format_exc(), encoding="utf-8")
        draft.rename(folder / f"{rank}.error")
        code = 1
    sys.stdout.flush()
    os._exit(code)  # an orderly exit would wait on a process group whose peers may be gone


if __name__ == "__main__":
    main()
