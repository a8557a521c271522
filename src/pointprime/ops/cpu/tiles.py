"""The register-tiled matrix multiplication micro-kernels of the convolution, as LLVM IR.

The output matrix is split into column panels of at most `MAX_PANEL_VECTORS` vectors, and each panel
into tiles of as many rows as the registers can accumulate. Every tile shape is compiled once, so a
new channel count needs no recompilation. bfloat16 operands use the same loops, two to a word.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from pointprime.ops.cpu import simd
from pointprime.ops.cpu.simd import INDEX, LANES, MatrixView

MAX_PANEL_VECTORS = 4 if simd.MAX_ACCUMULATORS > 12 else 3
MAX_TILE_ROWS = 8


class _Arguments:
    """The arguments of a micro-kernel, flattened to LLVM values so that they can be passed on.

    `values` has the data pointer and width of the output, left and right matrices, then the
    pointers to the source and target rows, then the number of pairs.
    """

    def __init__(
        self, builder: Any, values: list[Any], emit_multiply_add: Callable[..., Any]
    ) -> None:
        self.builder = builder
        self.values = values
        self.emit_multiply_add = emit_multiply_add
        self.output = MatrixView(builder, *values[0:2])
        self.left = MatrixView(builder, *values[2:4])
        self.right = MatrixView(builder, *values[4:6])
        self.sources, self.targets, self.pair_count = values[6:]

    @classmethod
    def from_call(cls, context: Any, builder: Any, signature: Any, args: Any) -> Self:
        """Flatten an intrinsic's arguments: three matrices, then two index arrays."""
        values = []
        for numba_type, array in zip(signature.args[:3], args):
            view = MatrixView.from_array(context, builder, numba_type, array)
            values += [view.data, view.width]
        sources, targets = (
            context.make_array(numba_type)(context, builder, array)
            for numba_type, array in zip(signature.args[3:], args[3:])
        )
        values += [sources.data, targets.data, sources.nitems]
        is_bfloat16 = signature.args[1].dtype == types.uint16
        return cls(builder, values, simd.emit_bfloat16_dot if is_bfloat16 else simd.emit_fma)

    def load_pair(self, index: Any) -> list[Any]:
        """Emit loads of the source row and the target row of pair number `index`."""
        builder = self.builder
        return [
            builder.sext(builder.load(builder.gep(rows, [index])), INDEX)
            for rows in (self.sources, self.targets)
        ]


class _Tile(NamedTuple):
    """One tile of the output, to which a sum of outer products is added."""

    output_pointers: list[Any]  # one for each row
    step_count: Any  # the length of the sum
    # Maps a step to a pointer to each row's scalar, and a pointer to the vectors they multiply.
    locate_operands: Callable[[Any], tuple[list[Any], Any]]


# Maps the arguments, the indices of a tile's rows and its first column to the tile.
_TileLocator = Callable[[_Arguments, list[Any], Any], _Tile]


def _emit_tile(arguments: _Arguments, vector_count: int, tile: _Tile) -> None:
    builder = arguments.builder
    accumulators = [
        [
            cgutils.alloca_once_value(builder, simd.emit_load(builder, pointer, index))
            for index in range(vector_count)
        ]
        for pointer in tile.output_pointers
    ]
    with cgutils.for_range(builder, tile.step_count) as loop:
        scalar_pointers, vector_pointer = tile.locate_operands(loop.index)
        vectors = [simd.emit_load(builder, vector_pointer, index) for index in range(vector_count)]
        for scalar_pointer, row_accumulators in zip(scalar_pointers, accumulators):
            scalar = simd.emit_splat(builder, builder.load(scalar_pointer))
            for vector, accumulator in zip(vectors, row_accumulators):
                total = builder.load(accumulator)
                total = arguments.emit_multiply_add(builder, scalar, vector, total)
                builder.store(total, accumulator)
    for pointer, row_accumulators in zip(tile.output_pointers, accumulators):
        for index, accumulator in enumerate(row_accumulators):
            simd.emit_store(builder, builder.load(accumulator), pointer, index)


def _define_panel_function(caller: _Arguments, vector_count: int, locate_tile: _TileLocator) -> Any:
    """Define an LLVM function of (row count, first column, *arguments) that computes one panel.

    If it were inlined, LLVM would hoist the addresses of every tile shape at once, and spill them.
    """
    module = caller.builder.module
    parameter_types = [INDEX, INDEX, *(value.type for value in caller.values)]
    function_type = ir.FunctionType(ir.VoidType(), parameter_types)
    function = ir.Function(module, function_type, module.get_unique_name("panel"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    function.attributes.add("optsize")  # the tiles are already unrolled
    builder = ir.IRBuilder(function.append_basic_block())
    row_count, column, *values = function.args
    arguments = _Arguments(builder, values, caller.emit_multiply_add)

    max_height = min(MAX_TILE_ROWS, simd.MAX_ACCUMULATORS // vector_count)
    remainder_heights = [height for height in (4, 2, 1) if height < max_height]
    start = INDEX(0)
    for height in [max_height, *remainder_heights]:
        stop = builder.sub(row_count, builder.urem(builder.sub(row_count, start), INDEX(height)))
        with cgutils.for_range_slice(builder, start, stop, INDEX(height)) as (first_row, _):
            rows = [builder.add(first_row, INDEX(row)) for row in range(height)]
            _emit_tile(arguments, vector_count, locate_tile(arguments, rows, column))
        start = stop
    builder.ret_void()
    return function


def _emit_panels(arguments: _Arguments, row_count: Any, locate_tile: _TileLocator) -> None:
    """Emit a loop that covers the output's columns with panels of nearly equal width."""
    builder = arguments.builder
    total_vectors = builder.udiv(arguments.output.width, INDEX(LANES))
    rounded_up = builder.add(total_vectors, INDEX(MAX_PANEL_VECTORS - 1))
    panel_count = builder.udiv(rounded_up, INDEX(MAX_PANEL_VECTORS))
    with cgutils.for_range(builder, panel_count) as panel:
        next_panel = builder.add(panel.index, INDEX(1))
        start = builder.udiv(builder.mul(panel.index, total_vectors), panel_count)
        stop = builder.udiv(builder.mul(next_panel, total_vectors), panel_count)
        for vector_count in range(1, MAX_PANEL_VECTORS + 1):
            has_width = builder.icmp_signed("==", builder.sub(stop, start), INDEX(vector_count))
            with builder.if_then(has_width):
                function = _define_panel_function(arguments, vector_count, locate_tile)
                column = builder.mul(start, INDEX(LANES))
                builder.call(function, [row_count, column, *arguments.values])


def _locate_product_tile(arguments: _Arguments, pair_indices: list[Any], column: Any) -> _Tile:
    """A tile of `add_products` has a row for each pair, and sums over the input channels."""
    pairs = [arguments.load_pair(index) for index in pair_indices]
    input_rows = [arguments.left.emit_address(source, INDEX(0)) for source, _ in pairs]

    def locate_operands(channel: Any) -> tuple[list[Any], Any]:
        scalar_pointers = [arguments.builder.gep(row, [channel]) for row in input_rows]
        return scalar_pointers, arguments.right.emit_address(channel, column)

    output_pointers = [arguments.output.emit_address(target, column) for _, target in pairs]
    return _Tile(output_pointers, arguments.left.width, locate_operands)


def _locate_outer_product_tile(arguments: _Arguments, channels: list[Any], column: Any) -> _Tile:
    """A tile of `add_outer_products` has a row for each input channel, and sums over the pairs."""

    def locate_operands(pair_index: Any) -> tuple[list[Any], Any]:
        source, target = arguments.load_pair(pair_index)
        first = arguments.left.emit_address(source, channels[0])
        scalar_pointers = [arguments.builder.gep(first, [INDEX(i)]) for i in range(len(channels))]
        return scalar_pointers, arguments.right.emit_address(target, column)

    output_pointers = [arguments.output.emit_address(channel, column) for channel in channels]
    return _Tile(output_pointers, arguments.pair_count, locate_operands)


@intrinsic
def add_products(
    typing_context: Any, y: Any, x: Any, weight: Any, sources: Any, targets: Any
) -> Any:
    """Compute `y[targets] += x[sources] @ weight`. No row may be in `targets` twice."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arguments = _Arguments.from_call(context, builder, signature, args)
        _emit_panels(arguments, arguments.pair_count, _locate_product_tile)

    return types.void(y, x, weight, sources, targets), emit_code


@intrinsic
def add_outer_products(
    typing_context: Any, weight: Any, x: Any, y: Any, sources: Any, targets: Any
) -> Any:
    """Compute `weight += x[sources].T @ y[targets]`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arguments = _Arguments.from_call(context, builder, signature, args)
        _emit_panels(arguments, arguments.left.width, _locate_outer_product_tile)

    return types.void(weight, x, y, sources, targets), emit_code
