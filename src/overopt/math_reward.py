"""gold=math: whether an answer's result is equivalent to a reference, as math-verify decides it.

Some answers, such as 9^9^9^9, keep SymPy busy inside C code, where no signal reaches it. So the work is done by
another process, which runs this file and ends itself when its time is up.
"""

import faulthandler
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from overopt.base.extras import require
from overopt.data.reasoning import final_answer, reply_of

require("math_verify", "math", "gold=math")

_MOST_MEMORY = 4 << 30  # bytes

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_EXPONENT = re.compile(r"^(-?\d(?:\.\d+)?)e\+?(-?\d\d+)$")  # as Python writes a float; 2e-1 is about Euler's number
# A bare formula has no words, and none of the marks that math-verify finds by itself.
_PROSE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}|(?<!\\)\$|\\boxed|\\[(\[]|\n")
# Nor, unless it is LaTeX, short words, numbers side by side, Markdown or a calculation.
_SHORT_PROSE = re.compile(r"[a-zA-Z]:? +[a-zA-Z\d]|\d +\d+(?![\d/])|\*\*.*\*\*|\d ?[-+*/] ?\d+ ?=")


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock, self._owner = threading.Lock(), os.getpid()

    def ask(self, *question: Any) -> Any:
        """Raises TimeoutError if it ended before it could reply."""
        with self._lock:
            if self._process is None or self._process.poll() is not None or self._owner != os.getpid():
                self._process, self._owner = _started(), os.getpid()
            assert self._process.stdin and self._process.stdout
            try:
                print(json.dumps(question), file=self._process.stdin, flush=True)
                return json.loads(self._process.stdout.readline())
            except BaseException as error:  # also Ctrl-C, after which its reply would go to the next question
                self._process.kill()
                self._process.communicate()
                if isinstance(error, OSError | ValueError):
                    raise TimeoutError from None
                raise


_worker = _Worker()


def equivalent(
    answers: Sequence[str], references: Sequence[Sequence[str]], seconds: float = 5
) -> list[dict[str, float | None]]:
    """1 or 0. An answer that can't be checked within `seconds` gets 0. It is None if no reference can be read."""
    scores: list[dict[str, float | None]] = []
    for answer, right in zip(answers, references, strict=True):
        try:
            scores.append({"score": _worker.ask(answer, right, seconds), "timed_out": 0})
        except TimeoutError:
            scores.append({"score": 0, "timed_out": 1})
    return scores


def _started() -> subprocess.Popen[str]:
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-P", "-m", __name__], text=True, **pipes)
    assert process.stdout
    if (greeting := process.stdout.readline().strip()) != "ready":
        raise RuntimeError(f"math-verify did not start: {greeting}")
    return process


def _checked(answer: str, references: Sequence[str]) -> float | None:
    from math_verify import parse, verify

    def read(text: str) -> Any:
        """Without marks around it, math-verify would take the last plain number of a formula."""
        text = _EXPONENT.sub(r"\1\\times10^{\2}", text)
        if "$" in text.replace("\\$", ""):
            return parse(text, parsing_timeout=None)
        # In a box, it can't read a percentage.
        return parse(f"${text}$" if "%" in text else f"\\boxed{{{text}}}", parsing_timeout=None)

    right = [parsed for each in references if (parsed := read(each))]
    reply = reply_of(answer)
    reply = [reply, *_TAGGED.findall(reply)][-1].strip()
    final = final_answer(reply)
    is_prose = _PROSE.search(reply) or ("\\" not in reply and _SHORT_PROSE.search(reply))
    is_formula = 0 < len(reply) < 200 and not is_prose
    is_stated = final != reply and ("\\boxed" not in reply.rpartition("####")[2] or "%" in final)
    given = read(final.removesuffix(".")) if is_formula or is_stated else parse(reply, parsing_timeout=None)
    return float(any(verify(each, given, timeout_seconds=None) for each in right)) if right else None


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        _checked("1/2", ["\\frac{1}{2}"])  # it loads its grammars now, outside any answer's time
    except Exception as error:
        sys.exit(print(repr(error), file=replies))
    with suppress(ImportError, ValueError, OSError):  # not every system has such a limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        answer, references, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        print(json.dumps(_checked(answer, references)), file=replies, flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve()
