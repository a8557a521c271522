import pytest
import torch

from pointprime.ops import backend, selftest


@pytest.fixture
def device():
    """A GPU if there is one. Otherwise the kernels run in Triton's interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def gpu(device, monkeypatch):
    """The Triton primitives, chosen for every float32 tensor, with no self-test result cached."""
    primitives = pytest.importorskip("pointprime.ops.gpu", reason="Triton is not installed")
    monkeypatch.setattr(backend, "cpu", primitives)
    if device.type == "cpu":  # the interpreter would multiply the bits of bfloat16 as integers
        from triton.language import float32
        from triton.runtime.interpreter import InterpreterBuilder

        create_dot = InterpreterBuilder.create_dot

        def create_float32_dot(self, a, b, *rest):
            return create_dot(self, self.cast_impl(a, float32), self.cast_impl(b, float32), *rest)

        monkeypatch.setattr(InterpreterBuilder, "create_dot", create_float32_dot)
    caches = selftest.run_check, selftest._warn_once, backend.load_gpu_primitives
    for cached in caches:
        cached.cache_clear()
    yield primitives
    for cached in caches:
        cached.cache_clear()
