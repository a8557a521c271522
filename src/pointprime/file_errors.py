"""Per-file error collection, so that one bad file does not stop the work on the others."""

import errno
from collections.abc import Callable, Iterable, Sequence

from pointprime.errors import PointprimeError
from pointprime.progress import track_progress

# These would recur for every remaining file, so they end the job.
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def capture_file_error[Item, Result](
    function: Callable[[Item], Result], item: Item
) -> Result | PointprimeError:
    """Return `function(item)`, or the error that concerns this file alone.

    `item` is a path, or an object with a `path`. The returned error holds no traceback, whose
    frames would keep the file's arrays alive.
    """
    try:
        return function(item)
    except PointprimeError as error:
        return PointprimeError(*error.args)
    except OSError as error:
        if error.errno in _STORAGE_ERRNOS:
            raise
        path = getattr(item, "path", item)
        failed_path = error.filename2 or error.filename or path
        location = "" if str(failed_path) == str(path) else f": {failed_path}"
        return PointprimeError(f"{path}: {error.strerror or error}{location}.")


def split_outcomes[Result](
    outcomes: Iterable[Result | PointprimeError],
) -> tuple[list[Result], list[str]]:
    """Separate results from errors, and return the results and the errors' messages."""
    results: list[Result] = []
    messages = []
    for outcome in outcomes:
        if isinstance(outcome, PointprimeError):
            messages.extend(str(outcome).splitlines())
        else:
            results.append(outcome)
    return results, messages


def map_files[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> tuple[list[Result], list[str]]:
    """Apply `function` to each file, and report progress under `description`.

    Returns the results of the good files in order, and the error messages of the bad ones.
    """
    tracked = track_progress(items, description, len(items))
    return split_outcomes(capture_file_error(function, item) for item in tracked)
