import os
import subprocess
import sys

SCRIPT = r"""
import logging, pathlib, sys
logging.basicConfig(filename="debug.log", format="%(message)s")
from overopt.base.process import prepare_process, read_any_arguments
read_any_arguments()
prepare_process()
text = "caf\xe9 \u27e6" + "".join(pathlib.Path(name).read_text() for name in sys.argv[1:] if name == "d\xe9.txt")
print(text)
logging.warning(text)
"""


def test_accents_reach_the_terminal_and_the_log_under_the_c_locale(tmp_path):
    (tmp_path / "dé.txt").write_text("ñ", encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = [
        subprocess.check_output([sys.executable, "-c", SCRIPT, *arguments], cwd=tmp_path, env=environment)
        for arguments in ([], ["dé.txt"])
    ]
    assert b"".join(printed) == (tmp_path / "debug.log").read_bytes() == "café ⟦\ncafé ⟦ñ\n".encode()
