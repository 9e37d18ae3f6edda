"""Python's operators: on its own numbers with its own rules, and on anything else as NumPy or the object has them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cudaep._dtypes import BOOL, FLOAT64, INT64
from cudaep._jit.control.flow import branch, select
from cudaep._jit.control.iteration import for_all, for_each, items_of, source_of
from cudaep._jit.control.merging import Variable
from cudaep._jit.control.writes import write
from cudaep._jit.library.language import lists
from cudaep._jit.library.registry import call, call_ufunc, implements, method
from cudaep._jit.objects.arrays import Array, Object, Unknown, buffer_of, standing_for
from cudaep._jit.objects.containers import Dict, List, LongTuple
from cudaep._jit.objects.conversion import Opaque, as_constant, describe, fixed_items, truth
from cudaep._jit.objects.unions import Union, definite
from cudaep._jit.tensors.checks import is_exact
from cudaep._jit.tensors.tensor import (
    INT64_RANGE,
    Number,
    Operand,
    Tensor,
    apply,
    cast,
    equal,
    python_number,
    require,
    tensor,
)
from cudaep._jit.tensors.variants import Variant, dispatch
from cudaep._jit.trace import Raised, Refusal, current

Operator = Callable[..., Any]

UFUNCS: dict[Operator, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.true_divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.matmul: np.matmul,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    operator.abs: np.absolute,
}

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_COMPARISONS = (*_ORDERS, operator.eq, operator.ne)
_LOW, _HIGH = INT64_RANGE
_OVERFLOW = "the integer grows beyond 64 bits; compute in floats, or in numpy.uint64, which wraps around"


def is_python_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Tensor) and value.is_python)


def is_python_integer(value: Any) -> bool:
    return isinstance(value, int) or (is_python_number(value) and tensor(value).dtype == INT64)


def operate(function: Operator, *operands: Any) -> Any:
    """The result of one of the `operator` module's functions."""
    if function in (operator.eq, operator.ne) and (same := _are_equal(*operands)) is not None:
        return same if function is operator.eq else negation(same)
    operands = tuple(map(definite, operands))
    if any(isinstance(x, Variant) for x in operands) and all(isinstance(x, Tensor | Number) for x in operands):
        return dispatch(functools.partial(operate, function), *operands, is_ufunc=True)
    arrays, texts = ([x for x in operands if isinstance(x, kind)] for kind in (Array, str | None))
    if arrays and texts and function in (operator.eq, operator.ne):
        return call(np.full_like, [arrays[0], function is operator.ne], {"dtype": bool})
    # A NumPy scalar makes an array of a list, but that it repeats one.
    scalars = [x for x in operands if isinstance(x, Tensor) and not x.is_python and function is not operator.mul]
    is_numpy = scalars or arrays
    if any(isinstance(x, List | tuple) for x in operands) and not is_numpy:
        return _in_order(function, *operands) if function in _ORDERS else lists.operate(function, *operands)
    if any(isinstance(x, Opaque | Object) and not isinstance(x, Array | List) for x in operands):
        if function is operator.or_ and all(isinstance(x, Dict) for x in operands):
            return Dict(operands[0].contents() | operands[1].contents())
        if not arrays:
            raise Refusal(f"jit has no operators for {' and '.join(map(describe, operands))}; use numbers and arrays")
    if not any(isinstance(x, Tensor | Array) for x in operands):
        return _folded(function, *operands)
    if any(x is None or isinstance(x, str) for x in operands):
        return (
            _folded(function, *as_constant(operands, "a number that meets a string"))
            if None not in operands
            else _folded(function, None, 0)
        )
    if all(map(is_python_number, operands)):
        return _on_numbers(function, *operands)
    return call(UFUNCS[function], operands, {})


def operate_in_place(function: Operator, target: Any, operand: Any) -> Any:
    """The result of an augmented assignment."""
    if isinstance(target := definite(target), Array):
        return call(UFUNCS[function], [target, operand], {"out": target})
    if isinstance(target, List) and (isinstance(target, LongTuple) or isinstance(definite(operand), Array)):
        return operate(function, target, operand)  # NumPy's operator comes before the list's.
    if isinstance(target, List) and function is operator.add:
        lists.extend(target, operand)
        return target
    if isinstance(target, Dict) and function is operator.or_:
        lists.update(target, operand)
        return target
    if isinstance(target, List):
        raise Refusal("jit cannot repeat a list in place; write `items = items * n`")
    result = operate(function, target, operand)
    if (stand_in := buffer_of(target)) is None:
        return result
    # An array changes in place, and a number does not.
    write(stand_in, stand_in.read())
    problem = f"line {current().place.line} changes it only on the paths where it is an array without axes"
    stand_in.set(Unknown(f"{problem}; write `y = y + x` for `y += x`"))
    return standing_for(result)


def _folded(function: Operator, *operands: Any) -> Any:
    try:
        return function(*operands)
    except Exception as error:
        raise Raised.like(error) from None


def negation(value: Any) -> Any:
    """As `not`."""
    return python_number(~tensor(truth(value)))


def _are_equal(a: Any, b: Any) -> Any:
    """`a == b` for all but numbers and arrays, for which it is None."""
    for x, y in ((a, b), (b, a)):
        if isinstance(x, Union) and (y is None or isinstance(y, str)):
            return truth(x.holds(y))
    if any(isinstance(x, Union) for x in (a, b)):
        return _are_equal(definite(a), definite(b))
    if any(isinstance(x, Array) for x in (a, b)):
        return None
    if all(isinstance(x, tuple | List) for x in (a, b)):
        if (type(a) is List) != (type(b) is List) or len(a := fixed_items(a)) != len(b := fixed_items(b)):
            return False
        pairs = (tensor(truth(operate(operator.eq, x, y))) for x, y in zip(a, b, strict=True))
        return truth(functools.reduce(operator.and_, pairs, tensor(True)))
    if isinstance(a, Dict) and isinstance(b, Dict):
        a, b = a.contents(), b.contents()
        return a.keys() == b.keys() and _are_equal(tuple(a.values()), tuple(b[key] for key in a))
    is_text = any(x is None or isinstance(x, str) for x in (a, b))
    return False if is_text and any(isinstance(x, Tensor | tuple | Object) for x in (a, b)) else None


def _in_order(function: Operator, a: Any, b: Any) -> Any:
    """The comparison of two tuples or lists, which is that of their first items that differ."""
    if not all(isinstance(x, tuple | List) for x in (a, b)) or (type(a) is List) != (type(b) is List):
        raise Raised(f"TypeError: {describe(a)} and {describe(b)} have no order")
    if not (a := fixed_items(a)) or not (b := fixed_items(b)):
        return function(len(a), len(fixed_items(b)))
    return branch(
        operate(operator.eq, a[0], b[0]),
        lambda: _in_order(function, a[1:], b[1:]),
        lambda: operate(function, a[0], b[0]),
    )


def is_same(a: Any, b: Any) -> Any:
    """As `is`."""
    for x, y in ((a, b), (b, a)):
        if y is None:
            return truth(x.holds(None)) if isinstance(x, Union) else x is None
        if isinstance(y, bool) and not isinstance(x, Union):
            return is_python_number(x) and tensor(x).dtype == BOOL and truth(equal(x, y))
    if any(isinstance(x, Tensor | Object | Array | Opaque | Union | tuple) for x in (a, b)):
        raise Refusal("jit takes `is` only with None, True and False; use ==")
    return a is b


def contains(container: Any, item: Any) -> Any:
    """As `item in container`."""
    if isinstance(container := definite(container), Dict | str):
        keys = container.contents() if isinstance(container, Dict) else container
        return _folded(operator.contains, keys, as_constant(item, "a key"))
    if isinstance(container, Array):
        return truth(call(np.any, [operate(operator.eq, container, item)], {}))
    return has_item(container, lambda other: truth(operate(operator.eq, item, other)), "in")


def has_item(iterable: Any, test: Callable[[Any], Any], name: str) -> Any:
    """Whether some item passes a test. The items after the first that does are not looked at."""
    is_found = Variable("", False)

    def look(item: Any) -> Any:
        is_found.set(test(item))
        return negation(is_found.get())

    for_each(source_of(iterable), look, name)
    return is_found.get()


def _position(sequence: Any, item: Any, /) -> Any:
    """As `sequence.index(item)`."""
    position, is_found = Variable("", 0), Variable("", False)

    def look(other: Any) -> Any:
        is_found.set(truth(operate(operator.eq, item, other)))
        position.set(python_number(tensor(position.get()) + negation(is_found.get())))
        return negation(is_found.get())

    for_each(items_of(sequence), look, "index")
    require(is_found.get(), "ValueError: the item is not there")
    return position.get()


def _count(sequence: Any, item: Any, /) -> Any:
    count = Variable("", 0)

    def look(other: Any) -> None:
        count.set(python_number(tensor(count.get()) + truth(operate(operator.eq, item, other))))

    for_all(items_of(sequence), look, "count")
    return count.get()


@method(List, "remove")
def remove(owner: List, item: Any, /) -> None:
    lists.pop(owner, _position(owner, item))


for _owner in (List, tuple):
    method(_owner, "index")(_position)
    method(_owner, "count")(_count)


def _is_huge(x: Operand) -> bool:
    return type(x) is int and not _LOW <= x <= _HIGH


def _on_numbers(function: Operator, *operands: Operand) -> Operand:
    """Python's own arithmetic: it raises for a division by zero, and its integers do not wrap around."""
    if any(map(_is_huge, operands)):
        if function is operator.truediv or any(isinstance(x, Tensor) and x.dtype.kind in "fc" for x in operands):
            operands = tuple(_folded(float, x) if _is_huge(x) else x for x in operands)
        elif function in _COMPARISONS:
            return bool(function(*(x if _is_huge(x) else 0 for x in operands)))
    ufunc, numbers = UFUNCS[function], [tensor(x) for x in operands]
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        numbers = [tensor(python_number(cast(x, INT64), (0, 1))) if x.dtype == BOOL else x for x in numbers]
    a, b = numbers[0], numbers[-1]
    if function in _ORDERS and "c" in (a.dtype.kind, b.dtype.kind):
        raise Raised("TypeError: complex numbers have no order")
    if ufunc in (np.true_divide, np.floor_divide, np.remainder) and b.bounds[0] <= 0 <= b.bounds[1]:
        require(~equal(b, 0), "ZeroDivisionError: division by zero")
    if all(x.dtype == INT64 for x in numbers) and ufunc in _INTEGER_RULES:
        return _INTEGER_RULES[ufunc](*numbers)
    if function in _COMPARISONS and {a.dtype, b.dtype} == {INT64, FLOAT64}:
        return _compare_exactly(ufunc, a, b)
    if ufunc is np.power:
        _require_power(a, b)
    is_root = b.dtype.kind != "c" and b.constant is not None and -0.5 <= b.number <= 1
    if (ufunc is np.power and not is_root) or (ufunc is np.absolute and a.dtype.kind == "c"):
        return in_range(ufunc, *numbers)
    return python_number(call_ufunc(ufunc, numbers, {}))


def in_range(ufunc: np.ufunc, *numbers: Tensor) -> Operand:
    """A ufunc's result as Python's number. It is an error if that has overflowed."""
    result = apply(ufunc, *numbers)
    were_finite = functools.reduce(operator.and_, (apply(np.isfinite, x) for x in numbers))
    require(~(apply(np.isinf, result) & were_finite), "OverflowError: the result is out of range")
    return python_number(result)


def _compare_exactly(ufunc: np.ufunc, a: Tensor, b: Tensor) -> Operand:
    """Python does not round an integer that it compares with a float."""
    integer, other = (a, b) if a.dtype == INT64 else (b, a)
    is_small = other.constant is not None and not 2**53 <= abs(other.number) <= 2**63
    if not (is_small or is_exact(integer, FLOAT64)):
        # Both of its parts are exact as floats, and so is the difference wherever it is small.
        low = apply(np.fmod, integer, 2**11)
        integer, other = low, other - cast(integer - low, FLOAT64)
    return python_number(apply(ufunc, integer, other) if a.dtype == INT64 else apply(ufunc, other, integer))


def _require_power(a: Tensor, b: Tensor) -> None:
    if "c" in (a.dtype.kind, b.dtype.kind):
        has_no_limit = (b.real < 0) | ~equal(b, b.real)
        return require(~(equal(a, 0) & has_no_limit), "ZeroDivisionError: 0 has no negative or complex power")
    if (is_negative := truth(b < 0)) is not False:
        require(~(equal(a, 0) & is_negative), "ZeroDivisionError: 0 cannot be raised to a negative power")
    if b.dtype == FLOAT64 and (is_fraction := truth(apply(np.floor, b) < b)) is not False:
        require(~((a < 0) & is_fraction), "a negative number to a fractional power is complex; write complex(x) ** y")
    return None


def _checked(result: Tensor, candidates: list[int], fits: Callable[[], Tensor]) -> Operand:
    """An integer whose extremes are among `candidates`, checked only if one of those is too large."""
    if min(candidates) < _LOW or max(candidates) > _HIGH:
        require(fits(), _OVERFLOW)
    return python_number(result, (max(min(candidates), _LOW), min(max(candidates), _HIGH)))


def _within(x: Tensor, low: int, high: int) -> Tensor:
    tests = ([x >= low] if x.bounds[0] < low else []) + ([x <= high] if x.bounds[1] > high else [])
    return functools.reduce(operator.and_, tests)


def _add(a: Tensor, b: Tensor) -> Operand:
    a, b = (b, a) if a.constant is not None else (a, b)
    total, n = a + b, b.bounds[0]

    def fits() -> Tensor:
        return ((a ^ total) & (b ^ total)) >= 0 if b.constant is None else _within(a, _LOW - n, _HIGH - n)

    return _checked(total, [x + y for x, y in zip(a.bounds, b.bounds, strict=True)], fits)


def _subtract(a: Tensor, b: Tensor) -> Operand:
    difference, n = a - b, b.bounds[0]

    def fits() -> Tensor:
        return ((a ^ b) & (a ^ difference)) >= 0 if b.constant is None else _within(a, _LOW + n, _HIGH + n)

    return _checked(difference, [x - y for x, y in zip(a.bounds, b.bounds[::-1], strict=True)], fits)


def _is_near(wrapped: Tensor, rounded: Tensor) -> Tensor:
    """Whether an int64 has not wrapped around, given its true value as a float."""
    return abs(rounded - wrapped) < 2.0**62


def _multiply(a: Tensor, b: Tensor) -> Operand:
    a, b = (b, a) if a.constant is not None else (a, b)
    product, n = a * b, b.bounds[0]

    def fits() -> Tensor:
        is_simple = b.constant is not None and n > 0
        return _within(a, -(-_LOW // n), _HIGH // n) if is_simple else _is_near(product, cast(a, FLOAT64) * b)

    return _checked(product, [x * y for x in a.bounds for y in b.bounds], fits)


def _floor_divide(a: Tensor, b: Tensor) -> Operand:
    candidates = [*a.bounds, 0] if b.bounds[0] >= 0 else [*a.bounds, -a.bounds[0], -a.bounds[1]]
    return _checked(a // b, candidates, lambda: (a > _LOW) | ~equal(b, -1))


def _remainder(a: Tensor, b: Tensor) -> Operand:
    return python_number(a % b, (min(b.bounds[0] + 1, 0), max(b.bounds[1] - 1, 0)))


def _power(a: Tensor, b: Tensor) -> Operand:
    if b.constant is not None and 0 < b.bounds[0] <= 4:
        return functools.reduce(lambda x, y: _multiply(tensor(x), tensor(y)), [a] * b.bounds[0])  # type: ignore[arg-type,return-value]
    if b.bounds[0] < 0 and b.bounds[1] <= 0:
        _require_power(a, b)
        return select(b < 0, python_number(cast(a, FLOAT64) ** b), 1)
    if b.bounds[0] < 0:
        require(b >= 0, "an integer to a negative power is a float; write the base as a float, such as 2.0")
    require(_is_near(result := a**b, cast(a, FLOAT64) ** b), _OVERFLOW)
    return python_number(result)


def _shift(ufunc: np.ufunc, a: Tensor, b: Tensor) -> Operand:
    if b.bounds[0] < 0:
        require(b >= 0, "ValueError: negative shift count")
    result = apply(ufunc, a, b)
    if ufunc is np.left_shift:
        require(equal(apply(np.right_shift, result, b), a), _OVERFLOW)
    return python_number(result)


_INTEGER_RULES: dict[np.ufunc, Callable[..., Operand]] = {
    np.add: _add,
    np.subtract: _subtract,
    np.multiply: _multiply,
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.power: _power,
    np.negative: lambda x: _checked(-x, [-n for n in x.bounds], lambda: x > _LOW),
    np.absolute: lambda x: _checked(abs(x), [0, *map(abs, x.bounds)], lambda: x > _LOW),
    np.left_shift: functools.partial(_shift, np.left_shift),
    np.right_shift: functools.partial(_shift, np.right_shift),
}

for _function in UFUNCS:
    implements(_function, folds=False)(functools.partial(operate, _function))
