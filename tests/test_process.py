import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, threading
from fsodkit.process import skip_interpreter_teardown

class Resource:
    def __del__(self):
        print("teardown")

resource = Resource()
with skip_interpreter_teardown():
    atexit.register(print, "handler")
    threading.Timer(0.1, print, ["thread"]).start()
    {statement}
"""


@pytest.mark.parametrize(
    ("statement", "exit_code", "expected"),
    [
        ("sys.exit()", 0, ["thread", "handler"]),
        ("sys.exit(3)", 3, ["thread", "handler"]),
        ("raise KeyError", 1, ["thread", "handler", "teardown"]),
    ],
)
def test_an_exit_skips_only_the_teardown(statement, exit_code, expected):
    command = [sys.executable, "-c", PROGRAM.format(statement=statement)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout.split()) == (exit_code, expected)
