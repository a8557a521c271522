"""The random number generators of crops, and thread-safe seeded use of torch's global one."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import torch

_generator_lock = threading.RLock()


class CropKey(NamedTuple):
    """Identifies one training crop, whatever the ranks, micro-batches and workers."""

    seed: int
    step: int
    crop_index: int  # within the step


def make_crop_generator(key: CropKey) -> np.random.Generator:
    """Return the generator from which the crop `key` is drawn."""
    sequence = np.random.SeedSequence([key.seed, key.step], spawn_key=(key.crop_index,))
    return np.random.default_rng(sequence)


def get_crop_key(rng: np.random.Generator) -> CropKey:
    """Return the key from which `make_crop_generator` made `rng`."""
    sequence = rng.bit_generator.seed_seq
    assert isinstance(sequence, np.random.SeedSequence) and isinstance(sequence.entropy, list)
    seed, step = sequence.entropy
    return CropKey(seed, step, sequence.spawn_key[0])


@contextmanager
def use_generator_state(state: torch.Tensor) -> Iterator[None]:
    """Give torch's CPU generator `state` within the block, and restore its own afterwards.

    A process has one such generator, so blocks in different threads run one at a time. Blocks
    may be nested. A generator function must not yield inside one, as it would keep the lock.
    """
    with _generator_lock, torch.random.fork_rng([]):
        torch.set_rng_state(state)
        yield


def seed_torch(seed: int) -> AbstractContextManager[None]:
    """Return a block like `use_generator_state`, in which the generator starts from `seed`."""
    return use_generator_state(torch.Generator().manual_seed(seed).get_state())
