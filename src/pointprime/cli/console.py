"""Runs a verb in a terminal: progress and messages go to stderr, and the result to stdout."""

import gc
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import pointprime
from pointprime.cli.arguments import add_objective_search_path, convert_to_arguments
from pointprime.cli.summaries import SUMMARIES
from pointprime.errors import PointprimeError, Stopped
from pointprime.escaping import escape_control_characters
from pointprime.progress import tracker

LOG_INTERVAL = 30  # seconds between progress lines without a terminal, as in a cluster's log
REDIRECTED_WIDTH = 1000  # columns, so that tables are not wrapped in a file or a pipe
_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


def _make_console(stderr: bool = False, quiet: bool = False) -> Console:
    """Return a console that prints users' names as they are, without interpreting markup."""
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if not isinstance(record.msg, PointprimeError):  # which escapes each of its lines
            text = escape_control_characters(text)
        prefix = _PREFIXES.get(record.levelno, "")
        self.console.print(prefix + text, style=_STYLES.get(record.levelno), soft_wrap=True)


class _ProgressDisplay(Progress):
    def __init__(self, console: Console) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )

    def track_items(self, items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
        """Yield the `total` items with a progress bar, or with log lines without a terminal."""
        description = escape_control_characters(description)
        task = self.add_task(description, total=total)
        start_time = time.monotonic()
        last_log_time = start_time
        try:
            for count, item in enumerate(items, 1):
                yield item
                self.advance(task)
                now = time.monotonic()
                if self.disable and now - last_log_time > LOG_INTERVAL:
                    remaining = timedelta(seconds=round((now - start_time) * (total / count - 1)))
                    line = f"{description} {count}/{total}, {remaining} left"
                    self.console.print(line, soft_wrap=True)
                    last_log_time = now
        finally:
            self.remove_task(task)


def _escape_strings(value: Any) -> Any:
    """Return a copy of a verb's result in which no name holds a control character."""
    if isinstance(value, str):
        return escape_control_characters(value)
    if isinstance(value, dict):
        return {key: _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escape_strings, value))
    return value


def _call_verb(verb: str, parameters: dict[str, Any], is_quiet: bool) -> Any:
    """Return the verb's result. A user's mistake or a signal ends in a message and an exit."""
    console = _make_console(stderr=True, quiet=is_quiet)
    handler = _ConsoleHandler(console)
    progress = _ProgressDisplay(console)
    log = logging.getLogger("pointprime")
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    tracker_token = tracker.set(progress.track_items)
    try:
        arguments = convert_to_arguments(parameters)
        if parameters.keys() & {"method", "methods"}:
            add_objective_search_path(arguments)
        function = getattr(pointprime, verb)
        if not gc.isenabled():  # what has been imported by now lives until the exit
            gc.freeze()
            gc.enable()
        with progress:
            return function(**arguments)
    except (PointprimeError, OSError) as error:
        console.quiet = False  # the error may be on this rank only
        if isinstance(error, OSError) and error.strerror:
            path = error.filename or parameters.get("out") or "pointprime"
            log.error(f"{path}: {error.strerror}")
        else:
            log.error(error)
        raise typer.Exit(2) from None
    except Stopped as stop:
        log.info(stop)
        raise typer.Exit(128 + stop.signal) from None
    finally:
        tracker.reset(tracker_token)
        log.removeHandler(handler)


def run_command(verb: str, parameters: dict[str, Any]) -> None:
    """Call the function named `verb` with a command's `parameters`, and print its result."""
    parameters = dict(parameters)
    prints_json = parameters.pop("json")
    is_main_process = os.environ.get("RANK", "0") == "0"  # torchrun's other ranks print no result
    result = _call_verb(verb, parameters, is_quiet=not is_main_process)
    if not is_main_process:
        return
    if prints_json:
        typer.echo(json.dumps(result, indent=2))
        return
    console = _make_console()
    if not console.is_terminal:
        console.width = REDIRECTED_WIDTH
    for item in SUMMARIES[verb](_escape_strings(result)):
        console.print(item, soft_wrap=isinstance(item, str))
