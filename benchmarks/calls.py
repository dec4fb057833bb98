"""How near scoring comes to the ideal rate of requests, and how long a lookup takes among many kept scores.

Run it on an idle machine. The store is a temporary folder, so TMPDIR chooses the disk.
"""

import asyncio
import hashlib
import io
import json
import multiprocessing
import os
import random
import re
import socket
import sys
import time
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import overopt
from overopt.store.kept import KeptScores

LATENCY, AT_ONCE, TARGET = 0.1, 32, 0.8
PROMPTS, ANSWERS, REPEATS = 200, 8, 3
LIKELIEST = [{"token": str(rank), "logprob": -rank, "bytes": list(b"%d" % rank)} for rank in range(1, 21)]
CHOICE = {"message": {"content": "1"}, "logprobs": {"content": [LIKELIEST[0] | {"top_logprobs": LIKELIEST}]}}
COMPLETION, REWARDS = json.dumps({"choices": [CHOICE]}).encode(), b'{"rewards": [0.5]}'
SCORERS = {"judge": ["gold=judge", "gold.served_model=any"], "reward server": ["gold=server"]}


def serve(listener, answered):
    """A bare server, which leaves the processor to the client."""

    async def respond(reader, writer):
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                await asyncio.sleep(LATENCY)
                answered.value += 1
                reply = COMPLETION if b"/chat/completions" in head else REWARDS
                writer.write(
                    b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
                    % (len(reply), reply)
                )
        except (EOFError, OSError):
            writer.close()

    async def forever():
        await (await asyncio.start_server(respond, sock=listener)).serve_forever()

    asyncio.run(forever())


def seconds_to_score(url, settings):
    """Of the whole stage that scores, with a new store."""
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        answers = [f"Answer {number}. " + "Some more words. " * 40 for number in range(ANSWERS)]
        pools = ({"prompt": f"Question {number}?", "answers": answers} for number in range(PROMPTS))
        Path(folder, "answers.jsonl").write_text("\n".join(map(json.dumps, pools)))
        files = [f"data.path={folder}/answers.jsonl", f"store={folder}/store", f"hydra.run.dir={folder}/run"]
        calling = [f"gold.url={url}", f"gold.concurrency={AT_ONCE}"]
        overopt.run("task=score", "wandb.mode=disabled", *files, *settings, *calling)
        stages = json.loads(Path(folder, "run/summary.json").read_text())["stages"]
    return next(stage["timing"]["seconds"] for stage in stages if stage["name"] == "gold")


def rates():
    """Returns the scorers that miss the target."""
    print("| Scorer | Requests a second | Share of the ideal, median | Each run |\n| --- | --- | --- | --- |")
    answered, missed, ideal = multiprocessing.RawValue("i"), [], AT_ONCE / LATENCY
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=serve, args=(listener, answered), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    for name, settings in SCORERS.items():
        answered.value = 0
        shares = [PROMPTS * ANSWERS / seconds_to_score(url, settings) / ideal for _ in range(REPEATS)]
        assert answered.value == PROMPTS * ANSWERS * REPEATS
        each = ", ".join(f"{share:.0%}" for share in shares)
        print(f"| {name} | {median(shares) * ideal:.0f} | {median(shares):.0%} | {each} |", flush=True)
        missed += [name] * (median(shares) < TARGET)
    return missed


def key(number):
    return hashlib.sha256(number.to_bytes(8)).digest()[:16]


def lookups():
    """Each time with a new connection, as a run has. The file is in the system's cache."""
    print("\n| Kept scores | MB | µs to find one | µs to miss one |\n| --- | --- | --- | --- |")
    for size in (1000, 1_000_000):
        with TemporaryDirectory() as folder:
            file = Path(folder, "scores.sqlite")
            with closing(KeptScores(file)) as kept:
                kept.put({key(number): (random.random(), {"missing_mass": 0.01}, "") for number in range(size)}, 0)
            times = {0: [], size: []}
            for first in [*times] * 21:
                keys = [key(first + number) for number in random.sample(range(size), 1000)]
                with closing(KeptScores(file)) as kept:
                    started = time.perf_counter()
                    found = kept.get(keys)
                    times[first].append((time.perf_counter() - started) / len(keys) * 1e6)
                assert len(found) == (0 if first else len(keys))
            print(
                f"| {size:,} | {file.stat().st_size / 1e6:.1f} | {median(times[0]):.1f} | {median(times[size]):.1f} |"
            )


def main():
    missed = rates()
    lookups()
    print(f"\n{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    if missed:
        sys.exit(f"Below {TARGET:.0%} of the ideal rate: {', '.join(missed)}")


if __name__ == "__main__":
    main()
