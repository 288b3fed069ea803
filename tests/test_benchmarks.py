import sys

import pytest

from benchmarks import __main__ as benchmarks_cli
from benchmarks.harness import JobUnavailableError


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    def run(jobs, *args):
        monkeypatch.setattr(benchmarks_cli, "JOBS", jobs)
        return benchmarks_cli.main([*args, "--work", str(tmp_path)]), capsys.readouterr().out

    return run


def time_python(bench, code):
    return bench.time_command("python", [sys.executable, "-S", "-c", code], repeat=False)


def test_peak_memory_is_per_command_and_missed_target_is_saved(bench):
    runs = []

    def job(bench):
        runs.extend(
            time_python(bench, f"x = b'x' * {size}; print('{{\"n\": 3}}')") for size in (1, 100_000_000)
        )
        bench.add_ratio("slow", runs[0].output["n"], 2, min_value=2)
        bench.add_ratio("absent", bench.time_peer("no-such-peer", "", "none"), 2, min_value=2)

    exit_code, stdout = bench({"job": job})
    assert runs[0].peak_mb < 40 and 100 < runs[1].peak_mb < 140
    assert exit_code == 3
    assert "| job | slow | 1.50× | ≥ 2× | **no** |\n| job | absent | not run | ≥ 2× |  |" in stdout
    assert bench({"job": job}, "--report") == (3, stdout)
    assert len(runs) == 2


def test_failure_is_isolated_to_its_job_and_inputs_are_cached(bench):
    counts = []

    def write_numbers(directory, count):
        counts.append(count)

    def failing_job(bench):
        time_python(bench, "raise SystemExit(5)")

    def unavailable_job(bench):
        raise JobUnavailableError("no data.")

    def passing_job(bench):
        bench.get_input(write_numbers, count=7)
        time_python(bench, "")
        bench.add_metric("objects", 7, "", max_value=7)

    jobs = {"failing": failing_job, "unavailable": unavailable_job, "passing": passing_job}
    assert bench(jobs, "failing", "passing", "--inputs-only") == (0, "")
    exit_code, stdout = bench(jobs)
    assert exit_code == 1 and counts == [7]
    assert "**Failed:** python exited with 5." in stdout and "Not run: no data." in stdout
    assert "| passing | objects | 7.00 | ≤ 7 | yes |" in stdout
