"""A Python builtin, in generated code, that multiplies NumPy arrays.

It returns None for anything unusual or wrong, which is for Python to mend or explain, and for a
large product with no options, for which Python may know a better algorithm.
"""

import math

from tilewright.backends.cpu.builder import Builder
from tilewright.backends.cpu.cpython import WORD, Array, Objects
from tilewright.backends.cpu.matmul import driver
from tilewright.backends.cpu.matmul.job import Job, Matrix, is_large
from tilewright.backends.cpu.matmul.parts import Parts
from tilewright.backends.cpu.matmul.recipe import Recipe
from tilewright.backends.cpu.record import Record
from tilewright.backends.cpu.values import Pointer, Value, item_bytes, maximum, minimum

MAX_AXES = 64  # NumPy's
KEEPS_GIL = 1 << 18  # multiplications: a few microseconds, less than getting the GIL back may take


class Context(Record):
    objects: Objects
    pool: Value
    a_type: Value
    b_type: Value
    c_type: Value
    bias_type: Value


class Options(Record):
    """What the rarer calls add. `job` supplies alpha, beta, groups and settings."""

    job: Job
    is_disjoint: Value  # whether `out` is known to share no memory, with the others or itself
    may_decline: Value  # a large product, as a call with no options does
    only_plan: Value  # if set, the settings are completed in place and nothing is computed


def _checked(k: Builder, address: Value, context: Context, dtype: Value) -> Array:
    _require(k, context.objects.is_array(address))
    array = Array(k, address)
    _require(k, array.dtype.equals(dtype))
    return array


def _require(k: Builder, condition: Value) -> None:
    k.return_if(~condition, 0)


def _describe(
    k: Builder,
    words: Pointer,
    address: Value,
    has_rows: Value,
    has_columns: Value,
    axes: Value,
    sizes: Pointer,
) -> None:
    """Fill in a Matrix, and `sizes` with the batch's axes, then the rows and the columns."""
    array, matrix = Array(k, address), Matrix(words)
    own_axes = array.rank - has_rows.astype("int64") - has_columns.astype("int64")
    strides = k.pointer(matrix.batch_strides, "int64")
    with k.loop(0, axes) as axis:
        sizes[axis], strides[axis] = array.axis(axis + own_axes - axes, k.value(True, "bool"))
    sizes[axes], row_stride = array.axis(own_axes, has_rows)
    sizes[axes + 1], column_stride = array.axis(array.rank - 1, has_columns)
    matrix.set(address=array.data, row_stride=row_stride, column_stride=column_stride)


def _extent(k: Builder, address: Value, item: int, bounds: Pointer) -> Value:
    """Store the lowest address and the one past the highest. Returns whether an axis repeats."""
    array, repeats = Array(k, address), k.variable(0)
    bounds[0], bounds[1] = array.data, array.data + item
    with k.loop(0, array.rank) as axis:
        reach = (array.sizes[axis] - 1) * array.strides[axis]
        bounds[0], bounds[1] = bounds[0] + minimum(reach, 0), bounds[1] + maximum(reach, 0)
        repeats.value |= ((array.sizes[axis] > 1) & reach.equals(0)).astype("int64")
    return repeats.value


def entry(recipe: Recipe, k: Builder, own: Value, arguments: Pointer, count: Value) -> Value:
    """`(a, b, out, bias, options)`. A packed b is an array of bytes with its shape."""
    context = Context(Array(k, own).words)
    result = k.variable(0)
    with k.when(count.equals(5)):
        result.value = k.outline(_multiply, recipe, context.words, arguments)
    with k.when(result.value.equals(0)):
        result.value = context.objects.none
        k.call("Py_IncRef", result.value)
    return result.value.equals(-1).select(0, result.value)


def _multiply(k: Builder, recipe: Recipe, words: Pointer, arguments: Pointer) -> Value:
    """Returns a new reference to the result, 0 to decline, or -1 with an exception set."""
    context, options = Context(words), Options.on_stack(k)
    job = options.job
    job.set(alpha=k.value(1.0, "float64").view("int64"))
    options.set(may_decline=1)
    a_object, b_object, out, bias_object, given = (arguments[index] for index in range(5))
    with k.when(~given.equals(context.objects.none)):
        options.copy_from(Options(Array(k, given).words))
    a = _checked(k, a_object, context, context.a_type)
    b = _checked(k, b_object, context, context.b_type)
    has_rows, has_columns, yes = a.rank > 1, b.rank > 1, k.value(True, "bool")
    _require(k, (a.rank > 0) & (b.rank > 0))
    axes = maximum(maximum(a.rank, b.rank) - 2, 0)
    rank = axes + has_rows.astype("int64") + has_columns.astype("int64")
    shape, other = k.stack("int64", MAX_AXES + 2), k.stack("int64", MAX_AXES + 2)
    for matrix in (job.a, job.b, job.c, job.bias):
        matrix.set(batch_strides=k.stack("int64", MAX_AXES).address)
    with k.loop(0, axes) as axis:
        k.pointer(job.bias.batch_strides, "int64")[axis] = 0

    k.outline(_describe, job.a.words, a_object, has_rows, yes, axes, shape)
    k.outline(_describe, job.b.words, b_object, yes, has_columns, axes, other)
    _require(k, shape[axes + 1].equals(other[axes]))
    with k.loop(0, axes) as axis:
        size = shape[axis].equals(1).select(other[axis], shape[axis])
        _require(k, other[axis].equals(size) | other[axis].equals(1))
        shape[axis] = size
    # With groups, the caller's m is the tallest group's.
    m = job.groups.equals(0).select(shape[axes], job.m)
    job.set(m=m, k=other[axes], n=other[axes + 1], axes=axes, batch_sizes=shape.address)
    shape[axes + 1] = job.n
    if recipe.has_rivals:
        sizes = (size.astype("float64") for size in (job.m, job.n, job.k))
        _require(k, ~((options.may_decline > 0) & axes.equals(0) & is_large(*sizes)))

    with k.when(~bias_object.equals(context.objects.none)):
        bias = _checked(k, bias_object, context, context.bias_type)
        _require(k, bias.rank <= rank)
        k.outline(_describe, job.bias.words, bias_object, has_rows, has_columns, axes, other)
        with k.loop(0, axes + 2) as axis:
            _require(k, other[axis].equals(shape[axis]) | other[axis].equals(1))

    # Every group sees all of the result, and writes only its own rows.
    absent = job.groups.equals(0).select(0, axes)
    result, rank = k.variable(out), rank - absent
    with k.either(out.equals(context.objects.none)) as (new, existing):
        with new:
            with k.loop(0, axes + 2) as axis:
                other[axis] = shape[axis]
            other[axes] = has_rows.select(shape[axes], job.n)
            result.value = context.objects.new_array(rank, other + absent, context.c_type)
            k.return_if(result.value.equals(0), -1)
        with existing:
            array = _checked(k, out, context, context.c_type)
            _require(k, array.rank.equals(rank) & array.is_writable)
            with k.when(options.is_disjoint.equals(0)):
                _require(k, _is_disjoint(k, recipe, context, arguments))
    k.outline(_describe, job.c.words, result.value, has_rows, has_columns, axes, other)
    with k.when(~out.equals(context.objects.none)):
        with k.loop(absent, axes + 2) as axis:
            _require(k, other[axis].equals(shape[axis]))
        k.call("Py_IncRef", out)

    pool = k.pointer(context.pool, "int64")
    with k.when(options.only_plan > 0):
        k.outline(driver.prepare, recipe, pool, job.words, k.stack("int64", Parts.size()))
        Options(Array(k, given).words).job.settings.copy_from(job.settings)
    k.return_if(options.only_plan > 0, result.value)
    with k.when(_released(k, recipe, pool, job) > 0):
        k.call("Py_DecRef", result.value)
        k.call("PyErr_NoMemory", returns=WORD)
        result.value = -1
    with k.when(rank.equals(0) & out.equals(context.objects.none) & ~result.value.equals(-1)):
        result.value = k.call_address(context.objects.to_scalar, result.value)
        k.return_if(result.value.equals(0), -1)
    return result.value


def _is_disjoint(k: Builder, recipe: Recipe, context: Context, arguments: Pointer) -> Value:
    """Whether `out` lies apart from the operands, judging by their bounds alone."""
    own, other = k.stack("int64", 2), k.stack("int64", 2)
    apart = k.variable(
        k.outline(_extent, arguments[2], item_bytes(recipe.c), own).equals(0).astype("int64")
    )
    for index, dtype in ((0, recipe.a), (1, recipe.b or "int8"), (3, recipe.final)):
        with k.when(~arguments[index].equals(context.objects.none)):
            k.outline(_extent, arguments[index], item_bytes(dtype), other)
            apart.value &= ((own[1] <= other[0]) | (other[1] <= own[0])).astype("int64")
    return apart.value > 0


def _released(k: Builder, recipe: Recipe, pool: Pointer, job: Job) -> Value:
    """Compute the job, without the GIL unless it is tiny."""
    sizes = (size.astype("float64") for size in (job.m, job.n, maximum(job.k, 16), job.matrices()))
    state = k.variable(0)
    with k.when(math.prod(sizes) > KEEPS_GIL):
        state.value = k.call("PyEval_SaveThread", returns=WORD)
    failed = k.outline(driver.multiply, recipe, pool, job.words)
    with k.when(~state.value.equals(0)):
        k.call("PyEval_RestoreThread", state.value)
    return failed
