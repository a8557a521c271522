"""What a verb does before its work: argument checks, resetting torch's state, starting ranks."""

import inspect
from collections.abc import Callable
from functools import partial, wraps

from pointprime.pipeline.arguments import PathLike, check_arguments
from pointprime.settings import InferenceOptions
from pointprime.torch_state import use_default_torch_state
from pointprime.training.launch import run_on_all_ranks

__all__ = ["PathLike", "define_verb"]


def define_verb[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Make `function` a verb, which is independent of the caller's gradient mode and dtype.

    If it has the parameter `devices`, it runs on every rank: on torchrun's, or on that many
    processes of this machine.
    """
    signature = inspect.signature(function)

    @check_arguments
    @wraps(function)
    def call_verb(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        job = partial(function, *args, **kwargs)
        with use_default_torch_state():
            if "devices" not in signature.parameters:
                return job()
            arguments = signature.bind(*args, **kwargs).arguments
            device_count = InferenceOptions.from_options(devices=arguments.get("devices")).devices
            worker_job = partial(call_verb, *args, **kwargs)
            return run_on_all_ranks(job, worker_job, arguments.get("device", "auto"), device_count)

    return call_verb
