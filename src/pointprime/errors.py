"""The exceptions that end a job early because of its input, its settings or a signal."""

from importlib import import_module
from typing import Any

from pointprime.escaping import escape_control_characters

MAX_LISTED_FILES = 20


class PointprimeError(ValueError):
    """Bad input or a bad setting. The message names it, the cause and the remedy.

    Each argument is one line of the message. Control characters within a line, as from a file or
    class name, are escaped.
    """

    def __str__(self) -> str:
        return "\n".join(escape_control_characters(str(line)) for line in self.args)


class ColumnCountError(PointprimeError):
    """The number of names in `columns` differs from the number of columns in a file."""


class Collapsed(PointprimeError):
    """Pretraining has collapsed: the features of all points are nearly equal."""


class Stopped(KeyboardInterrupt):
    """A run has saved a checkpoint and stopped, because it received `signal`."""

    def __init__(self, message: str, signal: int = 2) -> None:
        super().__init__(message)
        self.signal = signal


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an error that says that `purpose` needs the package's `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise PointprimeError(
            f"{purpose} needs {error.name or module}. "
            f"Install pointprime with its '{extra}' or 'all' extra."
        ) from None


def raise_file_errors(messages: list[str], summary: str = "") -> None:
    """Raise one error that lists the `messages` of all bad files, if there are any."""
    if not messages:
        return
    lines = messages[:MAX_LISTED_FILES]
    if len(messages) > MAX_LISTED_FILES:
        lines.append(f"... and {len(messages) - MAX_LISTED_FILES} more files.")
    if summary:
        lines.append(summary)
    raise PointprimeError(*lines)
