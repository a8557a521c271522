"""Transfer of a program's classes and registrations to the subprocesses that pointprime starts.

Those processes do not run the program's main script, so what it defines is pickled by value.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps

import cloudpickle

from pointprime.errors import PointprimeError

_registrations: list[Callable[[], object]] = []


def serialise_for_subprocess(value: object, description: str, remedy: str) -> bytes:
    """Pickle `value`. If that is impossible, the error has its `description` and the `remedy`."""
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise PointprimeError(
            f"{description} cannot be sent to another process ({error}). {remedy}"
        ) from None


def repeat_on_all_ranks[**Arguments, Result](
    register: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a function that adds to a registry, so that `devices` repeats its calls."""

    @wraps(register)
    def register_and_record(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result = register(*args, **kwargs)
        _registrations.append(partial(register_and_record, *args, **kwargs))
        return result

    return register_and_record


def serialise_registrations() -> list[bytes]:
    """Return the recorded calls for `repeat_registrations`, except those that cannot be pickled.

    A job may need none of them, and one that needs a missing entry fails when it looks it up.
    """
    pickled_calls = []
    for call in _registrations:
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            pickled_calls.append(cloudpickle.dumps(call))
    return pickled_calls


def repeat_registrations(pickled_calls: list[bytes]) -> None:
    """Make the calls of `serialise_registrations`, except those whose module is not importable."""
    for pickled_call in pickled_calls:
        with suppress(ImportError, PointprimeError):  # an import may have made the same call
            pickle.loads(pickled_call)()
