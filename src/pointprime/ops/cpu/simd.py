"""Explicit float32 SIMD vectors for Numba kernels, as wide as this processor's registers.

LLVM's auto-vectoriser does not vectorise rows of 16 or 32 channels, so the kernels use these
intrinsics. Functions named `emit_*` generate LLVM IR, and are for writing other intrinsics.
"""

import operator
from collections.abc import Callable
from typing import Any, Self

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def _get_cpu_features() -> set[str]:
    """Return the LLVM features that Numba compiles for: `NUMBA_CPU_FEATURES`, or the host's."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return set(features.split(","))


_CPU_FEATURES = _get_cpu_features()
# We have measured bfloat16 to be faster only on AMD processors, which SSE4a identifies.
HAS_FAST_BFLOAT16 = {"+avx512bf16", "+sse4a"} <= _CPU_FEATURES


def _get_register_budget() -> tuple[int, int]:
    """Return the floats in a vector register, and the registers that may hold accumulators."""
    if "+avx512f" in _CPU_FEATURES:
        return 16, 24
    if "+avx" in _CPU_FEATURES:
        return 8, 12
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return 4, 24
    return 4, 12


LANES, MAX_ACCUMULATORS = _get_register_budget()
INDEX = ir.IntType(64)
INT32 = ir.IntType(32)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT32_VECTOR = ir.VectorType(INT32, LANES)
BFLOAT16_VECTOR = ir.VectorType(ir.IntType(16), LANES)


class _VectorType(types.Type):
    """Numba's type for a `VECTOR`."""


_vector = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


def _register_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Make the Python `operation` on two vectors compile to the LLVM `instruction`."""

    @type_callable(operation)
    def make_typer(typing_context: Any) -> Any:
        return lambda a, b: _vector if a == b == _vector else None

    @lower_builtin(operation, _VectorType, _VectorType)
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")


class MatrixView:
    """Emits the address arithmetic of a C-contiguous matrix, in 32-bit words.

    Attributes:
        data: An LLVM float pointer to the first word.
        width: An LLVM integer, the number of words in a row.
    """

    def __init__(self, builder: Any, data: Any, width: Any) -> None:
        self.builder = builder
        self.data = data
        self.width = width

    @classmethod
    def from_array(cls, context: Any, builder: Any, numba_type: Any, value: Any) -> Self:
        """Return a view of the 2-D Numba array `value`, whose items have 16 or 32 bits."""
        array = context.make_array(numba_type)(context, builder, value)
        items_per_word = INDEX(32 // numba_type.dtype.bitwidth)
        width = builder.udiv(builder.extract_value(array.shape, 1), items_per_word)
        return cls(builder, builder.bitcast(array.data, VECTOR.element.as_pointer()), width)

    def emit_address(self, row: Any, word: Any) -> Any:
        """Emit a pointer to word number `word` of `row`."""
        row_start = self.builder.gep(self.data, [self.builder.mul(row, self.width)])
        return self.builder.gep(row_start, [word])


def emit_load(builder: Any, pointer: Any, vector_index: int = 0) -> Any:
    """Emit an unaligned load of the vector that is `vector_index` vectors after `pointer`."""
    start = builder.bitcast(pointer, VECTOR.as_pointer())
    return builder.load(builder.gep(start, [INDEX(vector_index)]), align=4)


def emit_store(builder: Any, value: Any, pointer: Any, vector_index: int = 0) -> None:
    """Emit an unaligned store of `value`, `vector_index` vectors after `pointer`."""
    start = builder.bitcast(pointer, value.type.as_pointer())
    builder.store(value, builder.gep(start, [INDEX(vector_index)]), align=4)


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    first_lane = builder.insert_element(VECTOR(None), scalar, INDEX(0))
    return builder.shuffle_vector(first_lane, first_lane, INT32_VECTOR(None))


def _emit_call(builder: Any, name: str, return_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit `a * b + c`, fused if the processor can."""
    return _emit_call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def emit_bfloat16_dot(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit `c` plus, in each lane, the dot product of the bfloat16 pairs in `a` and `b`."""
    words = (builder.bitcast(value, INT32_VECTOR) for value in (a, b))
    return _emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, c, *words)


@intrinsic
def load(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return the vector `matrix[row, column : column + LANES]`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = MatrixView.from_array(context, builder, matrix, args[0])
        return emit_load(builder, view.emit_address(*args[1:]))

    return _vector(matrix, types.int64, types.int64), emit_code


@intrinsic
def store(typing_context: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """Set `matrix[row, column : column + LANES] = value`, in bfloat16 if `matrix` is uint16."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, row_index, column_index, vector = args
        view = MatrixView.from_array(context, builder, matrix, array)
        word = column_index
        if matrix.dtype == types.uint16:
            conversion = "llvm.x86.avx512bf16.cvtneps2bf16.512"
            vector = _emit_call(builder, conversion, BFLOAT16_VECTOR, vector)
            word = builder.lshr(column_index, INDEX(1))
        emit_store(builder, vector, view.emit_address(row_index, word))

    return types.void(matrix, types.int64, types.int64, _vector), emit_code


@intrinsic
def prefetch(typing_context: Any, matrix: Any, row: Any, word: Any) -> Any:
    """Prefetch the cache line of word number `word` of `matrix[row]` into the L2 cache."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = MatrixView.from_array(context, builder, matrix, args[0]).emit_address(*args[1:])
        flags = INT32(0), INT32(2), INT32(1)  # for reading, moderate locality, data cache
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *flags)

    return types.void(matrix, types.int64, types.int64), emit_code


@intrinsic
def splat(typing_context: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0])

    return _vector(types.float32), emit_code


@intrinsic
def compare_less(typing_context: Any, a: Any, b: Any) -> Any:
    """Return an integer mask with a bit set for each lane in which `a < b`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANES))
        return builder.zext(mask, INDEX)

    return types.int64(_vector, _vector), emit_code


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the maximum of the lanes of `vector`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        stride = LANES // 2
        while stride:
            permutation = INT32_VECTOR([lane ^ stride for lane in range(LANES)])
            shuffled = builder.shuffle_vector(value, value, permutation)
            value = builder.select(builder.fcmp_ordered(">", value, shuffled), value, shuffled)
            stride //= 2
        return builder.extract_element(value, INDEX(0))

    return types.float32(_vector), emit_code


@intrinsic
def select_greater(typing_context: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if a > b else if_false`, lane by lane.

    A comparison with NaN counts as true, so that ReLU propagates NaN.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_unordered(">", *args[:2]), *args[2:])

    return _vector(_vector, _vector, _vector, _vector), emit_code
