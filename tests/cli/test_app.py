import errno
import signal
import subprocess
import sys

import pytest

from fsodkit import __version__
from fsodkit.cli.app import COMMANDS
from fsodkit.errors import FsodkitError, GateError, InputError


def test_version(cli):
    assert cli("--version").stdout == f"fsodkit {__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    assert f"  fsodkit {command}" in cli(command, "--help").stdout.partition("Example")[2]


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fsodkit", "--help"], capture_output=True
    )
    imported = {line.split()[-1] for line in result.stderr.decode().splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "numpy", "rasterio", "pydantic"}


def test_shell_completion_lists_commands_and_flags(cli, monkeypatch):
    monkeypatch.setenv("_FSODKIT_COMPLETE", "complete_bash")
    for words, expected in (("fsodkit pru", "prune"), ("fsodkit prune --ke", "--keep")):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert cli().stdout.split() == [expected]


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (InputError("[bold]a.tif[/] is bad"), 2, "Error: [bold]a.tif[/] is bad\n"),
        (GateError("missed"), 3, "Error: missed\n"),
        (FsodkitError("diverged"), 1, "Error: diverged\n"),
        (KeyboardInterrupt(), 130, "Interrupted. Run the same command again"),
        (OSError(errno.ENOSPC, "No space left", "a.tif"), 1, "a.tif: No space left. Free some space"),
        (OSError(errno.EACCES, "Permission denied", "a.tif"), 2, "a.tif: Permission denied. Check the"),
        (MemoryError(), 1, "out of memory"),
    ],
)
def test_exceptions_map_to_a_message_and_an_exit_code(cli, monkeypatch, error, exit_code, message):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("fsodkit.cli.list.list_artifacts", raise_error)
    result = cli("list")
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert message in result.stderr


def test_sigterm_exits_like_ctrl_c(cli, monkeypatch):
    monkeypatch.setattr("fsodkit.cli.list.list_artifacts", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("list").exit_code == 130


@pytest.mark.parametrize("args", [["lst"], ["list", "--nope"], ["show"], ["prune", "--keep", "x"]])
def test_bad_usage_exits_2(cli, args):
    result = cli(*args)
    assert (result.exit_code, result.stdout) == (2, "")
