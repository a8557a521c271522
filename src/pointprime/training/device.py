"""Selection of the torch device."""

import torch

from pointprime.distributed import get_local_rank
from pointprime.errors import PointprimeError

CPU_GIGABYTES = 4  # fixed, so that a seed gives the same run on every machine
GPU_MEMORY_FRACTION = 0.6


def get_device_type(name: str) -> str:
    """Return the type, such as cpu or cuda, of the device that `--device name` selects."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return name.partition(":")[0]


def choose_device(name: str = "auto") -> torch.device:
    """Return the device for `--device name`. Each rank of a machine takes a different GPU."""
    if name == "auto":
        name = get_device_type(name)
    if name == "cuda":
        name = f"cuda:{get_local_rank()}"
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three
        reason = str(error).splitlines()[0][:120]
        raise PointprimeError(
            f"The device '{name}' cannot be used ({reason}). Try --device cpu."
        ) from None
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # where Triton launches
    return device


def get_memory_budget(device: torch.device) -> float:
    """Return the gigabytes that a training step may take."""
    if device.type == "cuda":
        return GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory / 1e9
    return CPU_GIGABYTES
