"""The entry point: global options, logging and exit codes."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NoReturn

from typer.main import get_command

from dds_pipelines import __version__
from dds_pipelines.cli import db, dbt, exports, gateways, importers, platform, runs, users
from dds_pipelines.cli.common import Invocation, command_group, printable
from dds_pipelines.core.allocation import collect_garbage_seldom
from dds_pipelines.core.errors import DdsError, UsageError, describe
from dds_pipelines.core.secrets import redact

app = command_group("""Move business data, and prove that it arrived whole.

\b
These options work anywhere in a command:
  --project DIR                    the project (default: DDS_PROJECT, else this folder)
  --json                           print one JSON object on standard output
  --log-level error|warning|info   how much goes to standard error
  --version
""")
app.add_typer(platform.app)
app.add_typer(exports.app, name="export")
app.add_typer(gateways.app, name="gateway")
app.add_typer(importers.app, name="import")
app.add_typer(runs.app, name="runs")
app.add_typer(db.app, name="db")
app.add_typer(dbt.app, name="dbt")
app.add_typer(users.app, name="user")
_commands = cache(partial(get_command, app))


def main() -> NoReturn:
    """Set the process up, run the command line, and exit with its code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # What we write is closed to other users; who may read as a group is up to each folder.
    os.umask(0o027)
    # Start-up and exit are much of a short command. NumPy would spin up threads that we never use.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    collect_garbage_seldom()
    code = run(sys.argv[1:])
    if threading.active_count() > 1:
        # Python would wait for threads that were abandoned in a call to a silent server.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(code)
    gc.freeze()
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run one command, print its errors, and return its exit code."""
    call = Invocation(None, as_json="--json" in arguments)
    try:
        options, rest = _global_options().parse_known_args(arguments)
        call.project = options.project
        if options.version:
            call.answer({"version": __version__}, f"dds-pipelines {__version__}")
            return 0
        with _logging_to_stderr(options.log_level):
            _commands()(rest, prog_name="dds", obj=call)
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
        if code and call.as_json and not call.answered:
            call.answer({"error": "Wrong usage." if code == 2 else "Interrupted."})
        return code if code in (0, 2) else 1
    except Exception as error:
        return _report(error, call)
    return 0


def _report(error: Exception, call: Invocation) -> int:
    if os.environ.get("DDS_DEBUG"):
        raise error
    print(f"Error: {printable(describe(error))}", file=sys.stderr)
    if not call.answered:
        call.answer({"error": describe(error)})
    return error.exit_code if isinstance(error, DdsError) else 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _global_options() -> argparse.ArgumentParser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--project")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--version", action="store_true")
    levels = ("error", "warning", "info")
    parser.add_argument("--log-level", type=str.lower, choices=levels, default="info")
    return parser


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} "
        line += record.getMessage()
        if record.exc_info and os.environ.get("DDS_DEBUG"):
            line += "\n" + self.formatException(record.exc_info)
        return printable(redact(line))


@contextmanager
def _logging_to_stderr(level: str) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setLevel(level.upper())
    handler.setFormatter(_Formatter())
    log = logging.getLogger("dds_pipelines")
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
