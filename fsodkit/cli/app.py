"""The `fsodkit` entry point: subcommand registration, and the mapping of exceptions to exit codes."""

import errno
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from fsodkit import __version__
from fsodkit.errors import DISK_FULL_ERRNOS, FsodkitError, InputError, create_encoding_error
from fsodkit.process import skip_interpreter_teardown, tune_process
from fsodkit.progress import close_bars
from fsodkit.runtime import distributed

# Each subcommand is the function `command` in the module of its name (with _ for -), in --help order.
# Only the module of the requested subcommand is imported.
COMMANDS = (
    "demo",
    "find",
    "count",
    "review",
    "prepare-splits",
    "tile",
    "base-train",
    "finetune",
    "ttl",
    "predict",
    "evaluate",
    "export",
    "run",
    "list",
    "show",
    "verify",
    "prune",
)

_DISTRIBUTED_COMMANDS = ("base-train", "finetune", "predict")

INTERRUPTED_EXIT_CODE = 130


def _print_version(requested: bool) -> None:
    if requested:
        print(f"fsodkit {__version__}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Few-shot object detection in aerial and satellite imagery.

    \b
    Example:
      fsodkit demo
    """


def build_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    """Return a Typer application with the subcommands named in `commands`."""
    app = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_handle_global_options)
    for name in commands:
        command = import_module(f"fsodkit.cli.{name.replace('-', '_')}").command
        app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(command)
    return app


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line `args` (by default, `sys.argv[1:]`) and exit.

    SIGTERM raises `KeyboardInterrupt` like Ctrl-C, so that both clean up the workspace.
    """
    args = sys.argv[1:] if args is None else args
    tune_process()
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    command_name = args[0] if args else ""
    try:
        if distributed.get_world_size() > 1 and command_name not in _DISTRIBUTED_COMMANDS:
            supported = ", ".join(_DISTRIBUTED_COMMANDS)
            raise InputError(f"torchrun is supported only for {supported}. Run other commands without it.")
        app = build_app([command_name] if command_name in COMMANDS else COMMANDS)
        app(args, prog_name="fsodkit")
    except SystemExit as exit_request:
        if exit_request.code != INTERRUPTED_EXIT_CODE:
            raise
        _exit_interrupted()
    except KeyboardInterrupt:
        _exit_interrupted()
    except FsodkitError as error:
        _exit_with_message(f"Error: {error}", error.exit_code)
    except OSError as error:
        converted = _convert_os_error(error)
        _exit_with_message(f"Error: {converted}", converted.exit_code)
    except UnicodeEncodeError as error:
        if error.encoding != "utf-8":
            raise
        # Only the surrogate escapes of an undecodable path or argument cannot be encoded as UTF-8.
        _exit_with_message(f"Error: {create_encoding_error(error.object)}", InputError.exit_code)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        _exit_with_message(
            "Error: out of memory. Close other programs, or use a smaller batch, window or tile size.", 1
        )
    finally:
        close_bars()
        signal.signal(signal.SIGTERM, previous_handler)


def run_program() -> None:
    """Run `main` as the whole process."""
    with skip_interpreter_teardown():
        main()


def _is_out_of_memory(error: Exception) -> bool:
    """torch has an exception class for device memory, but its CPU allocator raises a plain `RuntimeError`."""
    device_error_type = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, (MemoryError, device_error_type)):
        return True
    return any(marker in str(error) for marker in ("DefaultCPUAllocator:", "std::bad_alloc"))


def _convert_os_error(error: OSError) -> FsodkitError:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    if error.errno in DISK_FULL_ERRNOS:
        return FsodkitError(
            f"{cause}. Free some space (see `fsodkit prune`), then run the same command again."
        )
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return InputError(f"{cause}. Check the permissions, or choose another path.")
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP):
        return InputError(f"{cause}. Check the path.")
    return FsodkitError(cause)


def _exit_interrupted() -> NoReturn:
    _exit_with_message("Interrupted. Run the same command again to go on.", INTERRUPTED_EXIT_CODE)


def _exit_with_message(message: str, code: int) -> NoReturn:
    close_bars()
    print(message, file=sys.stderr)
    sys.exit(code)
