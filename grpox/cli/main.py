"""Runs a command, and gives its exit status. Nothing heavy is imported until it is needed."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Sequence

from grpox.cli import arguments, flags
from grpox.core.errors import Interrupted, UserError, refusing_exit, require
from grpox.runtime import gpu_memory, output, terminal
from grpox.runtime.output import printable

# All that these commands make is what they print, so they end when nobody reads it.
_ONLY_PRINTING = ("data", "score")
_SECONDS_FOR_THREADS_TO_END = 10
# What the terminal's status line says during a command, unless its work says more.
_ACTIVITIES = {
    "check": "Loading and checking",
    "eval": "Loading and evaluating",
    "versus": "Loading, sampling and judging",
    "export": "Exporting",
    "score": "Scoring",
    "probe": "Preparing the probes",
    "report": "Writing the report",
    "selftest": "Testing",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status: 0 only if it finished, 2 for a mistake."""
    # Transformers would advise that models are unavailable without PyTorch, which grpox never uses.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    gpu_memory.claim()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Rows are JSON, whatever the locale.
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except UserError as error:
        _say_with_notes(f"Error: {error}", error)
        return 2
    except KeyboardInterrupt as interrupt:
        _say_with_notes(str(interrupt) or "Interrupted.", interrupt)
        status = interrupt.exit_status if isinstance(interrupt, Interrupted) else 130
        if argv is None:  # This is the program itself, and no caller goes on.
            _exit_despite_threads(status)
        return status
    except output.OutputClosed:  # As in `grpox data FILE | head`.
        return 0
    finally:  # If Python's own flush at exit failed, it would change the status.
        output.lasting(sys.stdout).flush()
        output.lasting(sys.stderr).flush()


def _run(argv: Sequence[str]) -> int:
    rest, pairs = flags.split_settings(argv)
    args = arguments.make_parser().parse_args(rest)
    takes_settings = args.command in arguments.WITH_SETTINGS
    require(takes_settings or not pairs, f"{args.command} takes no --config.KEY.")
    settings = flags.settings_by_key(pairs, args)
    stdout = output.lasting(sys.stdout, raise_when_closed=args.command in _ONLY_PRINTING)
    is_quiet = settings.get("log.quiet", "").lower() in ("true", "1")
    doing = _ACTIVITIES.get(args.command, "Loading")
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(output.lasting(sys.stderr)),
        contextlib.nullcontext() if is_quiet else terminal.status(doing),
    ):
        from grpox.cli import commands, processes

        coordinator, process = vars(args).get("distributed"), vars(args).get("process")
        with processes.joined(coordinator, process), refusing_exit():
            status = getattr(commands, f"run_{args.command}")(args, settings)
    return status or 0


def _say_with_notes(message: str, error: BaseException) -> None:
    output.say(printable("\n".join([message, *getattr(error, "__notes__", ())])))


def _exit_despite_threads(status: int) -> None:
    """Python waits at exit for every thread, and a reward that hung may have left some."""
    timer = threading.Timer(_SECONDS_FOR_THREADS_TO_END, os._exit, [status])
    timer.daemon = True
    timer.start()
