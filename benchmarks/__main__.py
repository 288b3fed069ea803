"""Benchmark fsodkit and its peers, and print the results as Markdown.

Exits 1 if a job failed, else 3 if a target was missed.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, Bench, InputsReady, JobFailedError, JobUnavailableError, Options, log
from benchmarks.jobs import JOBS
from benchmarks.peers.environment import PeerEnvironment
from benchmarks.results import JobResult, describe_hardware, get_commit, render_markdown
from fsodkit.errors import FsodkitError


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    def resolve_path(text: str) -> Path:
        return Path(text).expanduser().resolve()

    jobs = "jobs:\n" + "\n".join(f"  {name:<18}{job.__doc__}" for name, job in JOBS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, jobs, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_data = os.environ.get("FSODKIT_TEST_DATA", str(ROOT.parent / "shared" / "data"))
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="default: all jobs")
    parser.add_argument(
        "--model",
        type=resolve_path,
        help="a trained default model, in its workspace; default: train one on NWPU",
    )
    parser.add_argument(
        "--data",
        type=resolve_path,
        default=default_data,
        help="the directory that contains nwpu-vhr10; default: FSODKIT_TEST_DATA",
    )
    parser.add_argument("--dota", type=resolve_path, help="DOTA v1.0's validation set, for backgrounds")
    parser.add_argument(
        "--work",
        type=resolve_path,
        default="~/.cache/fsodkit-bench",
        help="cache directory for inputs, peers and results",
    )
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--short", action="store_true", help="time the slowest commands on part of their work")
    sizes.add_argument("--smoke", action="store_true", help="tiny inputs, to check that the jobs run")
    parser.add_argument(
        "--install-peers", action="store_true", help="first install the Python peers in the work directory"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--inputs-only", action="store_true", help="build the inputs and models, and exit")
    modes.add_argument("--report", action="store_true", help="print the saved results, and exit")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.jobs if name not in JOBS]:
        parser.error(f"unknown job {unknown[0]!r}. Choose from: {', '.join(JOBS)}.")
    if args.model and not (args.model / "model.json").is_file():
        parser.error(f"{args.model} is not a model. Pass the output directory of base-train or finetune.")
    return args


def run_job(name: str, options: Options) -> JobResult | None:
    """Run the job `name`. Return its result, partial if it failed, or None under `--inputs-only`."""
    log(name)
    started = time.monotonic()
    result = JobResult(job=name, hardware=describe_hardware(), commit=get_commit())
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=options.work) as scratch:
        try:
            JOBS[name](Bench(options, Path(scratch), result))
        except InputsReady:
            return None
        except JobUnavailableError as error:
            result.notes.append(f"Not run: {error}")
        except (JobFailedError, FsodkitError) as error:
            result.failed = True
            result.notes.append(f"**Failed:** {error}")
    log(f"  {name} took {time.monotonic() - started:.0f} s")
    return result


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    size = "smoke" if args.smoke else "short" if args.short else "full"
    options = Options(args.work, args.data, args.model, size, args.inputs_only, args.dota)
    results_directory = args.work / ("smoke-results" if args.smoke else "results")
    results_directory.mkdir(parents=True, exist_ok=True)
    if args.install_peers and not PeerEnvironment(args.work / "peers").install():
        log("Peer installation failed. Missing peers are reported as not run.")
    results = []
    for name in args.jobs or JOBS:
        result_path = results_directory / f"{name}.json"
        if args.report:
            results += (
                [JobResult.model_validate_json(result_path.read_bytes())] if result_path.exists() else []
            )
        elif result := run_job(name, options):
            results.append(result)
            if result.runs:  # a skipped job must not overwrite its earlier result
                result_path.write_text(result.model_dump_json(indent=1), encoding="utf-8")
    if results:
        print(render_markdown(results, check_targets=not args.smoke))
    missed = not args.smoke and any(metric.missed for result in results for metric in result.metrics)
    return 1 if any(result.failed for result in results) else 3 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
