"""Vectors, raw memory and arithmetic for the CPU kernels, in LLVM's generic instructions.

LLVM maps a vector of any length onto the registers that the processor has, so the same code runs
on AVX-512, AVX2 and ARM. Operators work lane by lane, and a number stands for a vector of its
copies. A multiply may fuse with an add, but nothing assumes that numbers are finite.

An address is a plain integer, in bytes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
# A matrix product holds four rows of this many columns in registers. Only AVX-512 has room for 64.
_FEATURES = getattr(numba.config, "CPU_FEATURES", None)  # set if numba is told another processor
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
STRIP = 64 if "+avx512f" in _FEATURES else 16

intrinsic: Any = numba.extending.intrinsic  # its stub counts the typing context as an argument
_BYTE, _INT = ir.IntType(8), ir.IntType(32)

# For functions that only other compiled functions call. They allocate nothing and never raise.
_INNER: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled: Any = numba.njit(error_model="numpy", **_INNER)
# For links of a long chain of calls, as numba compiles a function again with each one above it.
inlined: Any = numba.njit(error_model="numpy", inline="always", **_INNER)


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int = LANES) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


FLOATS, INTS = Vector(types.float32), Vector(types.int32)
_STRIP_OF_FLOATS = Vector(types.float32, STRIP)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    empty = context.get_value_type(wanted)(None)
    number = context.cast(builder, value, given, wanted.element)
    single = builder.insert_element(empty, number, _INT(0))
    return _shuffle(builder, single, empty, [0] * wanted.lanes)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


# Operators.


def _define(operation: Any, on_floats: Any, on_ints: Any, compares: bool = False) -> None:
    @type_callable(operation)
    def _typing(context: Any) -> Any:
        def result(left: Any, right: Any) -> Vector | None:
            vector = left if isinstance(left, Vector) else right
            if not isinstance(vector, Vector):
                return None
            return Vector(types.boolean, vector.lanes) if compares else vector

        return result

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, Vector, types.Number)
    @lower_builtin(operation, types.Number, Vector)
    def _lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = next(x for x in signature.args if isinstance(x, Vector))
        pairs = zip(values, signature.args, strict=True)
        operands = [_as_vector(context, builder, *pair, vector) for pair in pairs]
        return (on_floats if vector.element == types.float32 else on_ints)(builder, *operands)


def _fusing(name: str) -> Callable[..., Any]:
    return lambda builder, x, y: getattr(builder, name)(x, y, flags=["contract"])


def _comparing(name: str, sign: str) -> Callable[..., Any]:
    return lambda builder, x, y: getattr(builder, name)(sign, x, y)


_define(operator.add, _fusing("fadd"), ir.IRBuilder.add)
_define(operator.sub, _fusing("fsub"), ir.IRBuilder.sub)
_define(operator.mul, _fusing("fmul"), ir.IRBuilder.mul)
_define(operator.truediv, ir.IRBuilder.fdiv, None)
_define(operator.and_, None, ir.IRBuilder.and_)
_define(operator.or_, None, ir.IRBuilder.or_)
_define(operator.lshift, None, ir.IRBuilder.shl)
_define(operator.rshift, None, ir.IRBuilder.lshr)
_SIGNS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ne: "!="}
for _operation, _sign in _SIGNS.items():
    _define(_operation, _comparing("fcmp_ordered", _sign), _comparing("icmp_signed", _sign), True)


@intrinsic
def where(typing: Any, condition: Any, yes: Any, no: Any) -> Any:
    vector = yes if isinstance(yes, Vector) else no

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_as_vector(context, builder, *x, vector) for x in pairs))

    return vector(condition, yes, no), code


def _filler(result: Vector) -> Any:
    @intrinsic
    def fill(typing: Any, number: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _as_vector(context, builder, values[0], signature.args[0], result)

        return result(number), code

    return fill


filled, filled_ints = _filler(FLOATS), _filler(INTS)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return INTS(), lambda *_: ir.VectorType(_INT, LANES)(list(range(LANES)))


def _conversion(instruction: str, given: Vector, wanted: Vector) -> Any:
    @intrinsic
    def convert(typing: Any, vector: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(values[0], context.get_value_type(wanted))

        return wanted(given), code

    return convert


to_floats = _conversion("sitofp", INTS, FLOATS)
bits_of = _conversion("bitcast", FLOATS, INTS)
from_bits = _conversion("bitcast", INTS, FLOATS)


def _reduction(join: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(typing: Any, vector: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            [left] = values
            while (count := left.type.count) > 1:
                halves = range(count // 2), range(count // 2, count)
                left = join(builder, *(_shuffle(builder, left, left, list(x)) for x in halves))
            return builder.extract_element(left, _INT(0))

        return types.float32(FLOATS), code

    return reduce


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


# Memory.


def _loader(stored: Any, result: Vector) -> Any:
    @intrinsic
    def load_lanes(typing: Any, address: Any, count: Any) -> Any:
        """Memory ends after `count` numbers. If that is within the vector, the rest is zero."""

        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address, count = values
            kind = ir.VectorType(stored, LANES)
            found, short = (cgutils.alloca_once(builder, kind) for _ in range(2))
            whole = builder.icmp_signed(">=", count, count.type(LANES))
            with builder.if_else(whole, likely=True) as (then, otherwise):
                with then:
                    builder.store(_load(builder, address, kind), found)
                with otherwise:
                    builder.store(kind(None), short)
                    source = builder.inttoptr(address, short.type)
                    cgutils.raw_memcpy(builder, short, source, count, stored.width // 8)
                    builder.store(builder.load(short), found)
            return builder.zext(builder.load(found), context.get_value_type(result))

        return result(types.int64, types.int64), code

    return load_lanes


load_8_bits, load_16_bits, load_32_bits = (_loader(ir.IntType(x), INTS) for x in (8, 16, 32))


def _plain_loader(result: Any) -> Any:
    @intrinsic
    def load_whole(typing: Any, address: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _load(builder, values[0], context.get_value_type(result))

        return result(types.int64), code

    return load_whole


load, load_ints, load_strip = map(_plain_loader, (FLOATS, INTS, _STRIP_OF_FLOATS))
float_at, int16_at, int32_at, int64_at = map(
    _plain_loader, (types.float32, types.int16, types.int32, types.int64)
)


@intrinsic
def store(typing: Any, address: Any, value: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _store(builder, *values)

    return types.void(types.int64, value), code


@intrinsic
def copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """So many bytes, which must not overlap."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, source = (builder.inttoptr(x, _BYTE.as_pointer()) for x in values[:2])
        cgutils.raw_memcpy(builder, target, source, values[2], 1)

    return types.void(*[types.int64] * 3), code


def viewer(dtype: Any) -> Any:
    """A function from an address to the record of this NumPy `dtype` that lies there."""
    record = numba.from_dtype(dtype)

    @intrinsic
    def record_at(typing: Any, address: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(record))

        return record(types.int64), code

    return record_at


@intrinsic
def address_of(typing: Any, record: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], ir.IntType(64))

    return types.int64(record), code


@intrinsic
def count_up(typing: Any, address: Any) -> Any:
    """Add one to an int64 that threads share, and return what it was."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        [address] = values
        counter = builder.inttoptr(address, address.type.as_pointer())
        return builder.atomic_rmw("add", counter, address.type(1), "acq_rel")

    return types.int64(types.int64), code


def _prefetcher(level: int) -> Any:
    @intrinsic
    def fetch(typing: Any, address: Any) -> Any:
        """Start to fetch a cache line. Any address will do, as nothing is read."""

        def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            pointer = builder.inttoptr(values[0], _BYTE.as_pointer())
            kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
            function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
            to_read, locality, as_data = _INT(0), _INT(4 - level), _INT(1)
            builder.call(function, [pointer, to_read, locality, as_data])

        return types.void(types.int64), code

    return fetch


prefetch, prefetch_near = map(_prefetcher, (2, 1))  # into these levels of the cache


@intrinsic
def pick(typing: Any, table: Any, indices: Any) -> Any:
    """`table[indices]`, from a vector."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, indices = values
        found = table.type(ir.Undefined)
        for lane in map(_INT, range(LANES)):
            number = builder.extract_element(table, builder.extract_element(indices, lane))
            found = builder.insert_element(found, number, lane)
        return found

    return FLOATS(FLOATS, INTS), code


@intrinsic
def look_up(typing: Any, table: Any, indices: Any) -> Any:
    """`table[indices]`, from the address of float32 numbers."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _as_vector(context, builder, values[0], types.int64, Vector(types.int64))
        offsets = builder.mul(builder.zext(values[1], first.type), first.type([4] * LANES))
        pointers = ir.VectorType(ir.FloatType().as_pointer(), LANES)
        floats, every = context.get_value_type(FLOATS), ir.VectorType(ir.IntType(1), LANES)
        given = [builder.inttoptr(builder.add(first, offsets), pointers), _INT(4)]
        given += [every([1] * LANES), floats(None)]
        kind = ir.FunctionType(floats, [x.type for x in given])
        name = f"llvm.masked.gather.v{LANES}f32.v{LANES}p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), given)

    return FLOATS(types.int64, INTS), code


@intrinsic
def transpose_square(typing: Any, target: Any, stride: Any, source: Any, source_stride: Any) -> Any:
    """Copy `[LANES, LANES]` float32 numbers, with rows and columns swapped."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def lines(first: Any, stride: Any) -> list[Any]:
            return [builder.add(first, builder.mul(stride, stride.type(i))) for i in range(LANES)]

        rows = [_load(builder, x, context.get_value_type(FLOATS)) for x in lines(*values[2:])]
        bit = 1
        while bit < LANES:  # each round swaps one bit of the row's number with that of the lane's
            for row in (x for x in range(LANES) if not x & bit):
                rows[row], rows[row + bit] = _swapped(builder, (rows[row], rows[row + bit]), bit)
            bit *= 2
        for address, row in zip(lines(*values[:2]), rows, strict=True):
            _store(builder, address, row)

    return types.void(*[types.int64] * 4), code


@intrinsic
def totals(typing: Any, source: Any) -> Any:
    """The `total` of each of `LANES` vectors that lie one after the other."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        [first], kind = values, context.get_value_type(FLOATS)
        addresses = (builder.add(first, first.type(4 * LANES * i)) for i in range(LANES))
        rows, bit = [_load(builder, x, kind) for x in addresses], 1
        while bit < LANES:  # as in `transpose_square`, but the two rows of each pair are added
            rows = [
                builder.fadd(*_swapped(builder, pair, bit))
                for pair in zip(rows[::2], rows[1::2], strict=True)
            ]
            bit *= 2
        return rows[0]

    return FLOATS(types.int64), code


def _swapped(builder: Any, pair: tuple[Any, Any], bit: int) -> list[Any]:
    """Two rows, with the row's number and this bit of the lane's number swapped."""
    low = [lane - bit + LANES if lane & bit else lane for lane in range(LANES)]
    high = [lane + LANES if lane & bit else lane + bit for lane in range(LANES)]
    return [_shuffle(builder, *pair, lanes) for lanes in (low, high)]


# Arithmetic on float32 vectors, in numba. A NaN that goes in comes out.

# Adding this leaves a number's nearest integer, plus the exponent's bias, in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG_2_HIGH = 0.693359375  # few bits, so that multiples of it are exact
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH


@compiled
def exp(x: Any) -> Any:
    """Within 3e-7 of the result, up to x = 88. It is 0 before subnormals, which are slow."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    halvings = _ROUNDER - rounded
    rest = x + halvings * _LOG_2_HIGH + halvings * _LOG_2_LOW
    series = rest * (1 / 720) + 1 / 120
    series = (((series * rest + 1 / 24) * rest + 1 / 6) * rest + 0.5) * rest + 1
    return where(x < -87, 0, (series * rest + 1) * from_bits(bits_of(rounded) << 23))


@compiled
def tanh(x: Any) -> Any:
    size, square = where(x < 0, 0 - x, x), x * x
    decay = exp(size * -2)
    far = (1 - decay) / (1 + decay)
    near = x * (1 + square * (square * (2 / 15) - 1 / 3))  # where `1 - decay` loses its digits
    return where(size < 0.1, near, where(x < 0, 0 - far, far))


@compiled
def fill_zeros(target: int, size: int) -> None:
    for place in range(target, target + size, 4 * LANES):
        store(place, filled(0))


@compiled
def add_product(
    target: int,
    target_stride: int,
    left: int,
    left_stride: int,
    right: int,
    right_stride: int,
    depth: int,
    columns: int,
    ahead: int,
    ahead_end: int,
) -> None:
    """`target[4, columns] += left[4, depth] @ right[depth, columns]`, in whole strips of columns.

    Meanwhile the bytes from `ahead` to `ahead_end` are fetched, at the pace that `right` is read.
    """
    for place in range(0, 4 * columns, 4 * STRIP):
        own, line = target + place, right + place
        first, second = load_strip(own), load_strip(own + target_stride)
        third, fourth = load_strip(own + 2 * target_stride), load_strip(own + 3 * target_stride)
        for factor in range(left, left + 4 * depth, 4):
            if ahead < ahead_end:
                for offset in range(0, 4 * STRIP, 64):
                    prefetch(ahead + offset)
                ahead += 4 * STRIP
            strip = load_strip(line)
            first = first + strip * float_at(factor)
            second = second + strip * float_at(factor + left_stride)
            third = third + strip * float_at(factor + 2 * left_stride)
            fourth = fourth + strip * float_at(factor + 3 * left_stride)
            line += right_stride
        store(own, first)
        store(own + target_stride, second)
        store(own + 2 * target_stride, third)
        store(own + 3 * target_stride, fourth)
