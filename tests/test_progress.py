import io
import itertools
import logging
import sys

from fsodkit import progress


def test_non_tty_progress_logs_periodically_with_eta(monkeypatch, caplog):
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, 10).__next__)
    with caplog.at_level(logging.INFO, "fsodkit"):
        assert list(progress.track(range(7), "Tiling")) == list(range(7))
    assert caplog.messages == ["Tiling: 3/7, 0:00:40 left", "Tiling: 6/7, 0:00:10 left"]


def test_tty_progress_nests_bars_and_escapes_markup(monkeypatch, caplog):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with caplog.at_level(logging.INFO, "fsodkit"):
        pairs = [a + b for a in progress.track("ab", "[/red]") for b in progress.track("xyz", "Windows")]
    assert pairs == ["ax", "ay", "az", "bx", "by", "bz"]
    assert sys.stderr is terminal
    assert all(text in terminal.getvalue() for text in ("[/red]", "Windows", "1/2"))
    progress.close_bars()


def test_listener_receives_the_running_loops(monkeypatch):
    reports = []
    monkeypatch.setattr("fsodkit.progress._LISTENER_INTERVAL_S", 0)
    monkeypatch.setattr("fsodkit.progress._listener", None)
    progress.set_listener(lambda tasks: reports.append([(task.description, task.done) for task in tasks]))
    for _ in progress.track([1], "outer"):
        list(progress.track([1], "inner"))
    assert reports == [
        [("outer", 0)],
        [("outer", 0), ("inner", 0)],
        [("outer", 0), ("inner", 1)],
        [("outer", 0)],
        [("outer", 1)],
        [],
    ]
