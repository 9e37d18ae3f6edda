"""The C text of types, dimensions and scalar expressions. The dialects differ here only in their float functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cudaep._compiler.lower.expressions import ATOMS, Access, Buffer, Expr, Variable, walk
from cudaep._dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, DType
from cudaep._primitives import Dim, Sym, dims
from cudaep._primitives.elementwise import TRANSCENDENTAL

_INTEGER_NAMES = {1: "char", 2: "short", 4: "int", 8: "long long"}
_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "equal": "==", "less": "<", "less_equal": "<="}
_INFIX |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_LIBRARY = {op: op.replace("arc", "a") for op in (*TRANSCENDENTAL, "sqrt", "floor", "ceil", "rint", "fmod")}
_LIBRARY |= {"absolute": "fabs", "power": "pow"}
_SIGNED_DIVISIONS = {"divide": "divide", "remainder": "modulo", "fmod": "leftover"}


def type_name(dtype: DType) -> str:
    if dtype in (BOOL, FLOAT32, FLOAT64):
        return {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"}[dtype]
    sign = "unsigned " if dtype.kind != "i" else "signed " if dtype.itemsize == 1 else ""
    return sign + _INTEGER_NAMES[dtype.itemsize]


def stored_name(dtype: DType) -> str:
    return "unsigned char" if dtype == BOOL else type_name(dtype)


def to_slot(dtype: DType, text: str) -> str:
    return f"{type_name(dtype)}_bits({text})" if dtype in (FLOAT32, FLOAT64) else f"(long long){text}"


def from_slot(dtype: DType, text: str) -> str:
    if dtype == FLOAT32:
        return f"bits_float((unsigned){text})"
    return f"bits_double({text})" if dtype == FLOAT64 else f"({type_name(dtype)}){text}"


def integer(value: int) -> str:
    value = dims.wrapped(value)
    if value == dims.INT64_MIN:
        return "(-9223372036854775807LL - 1)"
    text = str(value) if abs(value) < 2**31 else f"{value}LL"
    return f"({text})" if value < 0 else text


def literal(value: object, dtype: DType) -> str:
    array = np.asarray(value, dtype)
    if dtype == BOOL:
        return "true" if array else "false"
    if dtype not in FLOATS:
        return f"({type_name(dtype)}){integer(int(array))}"
    if dtype in HALVES or not np.isfinite(array):
        return from_slot(dtype, integer(int(array.view(f"u{dtype.itemsize}"))))
    return f"({float(array)!r}{'f' if dtype == FLOAT32 else ''})"


def operation(op: str, dtype: DType, args: list[str], own_functions: frozenset[str] = frozenset()) -> str:
    """The text of an elementwise primitive.

    `dtype` is the operands' type. Each of `args` is a name or a literal, so it may be repeated.
    """
    a, b = args[0], args[-1]
    if op == "where":
        return f"{a} ? {args[1]} : {b}"
    if op in ("minimum", "maximum"):
        wins = f"{a} {'<' if op == 'minimum' else '>'} {b}"
        return f"({wins}) | ({a} != {a}) ? {a} : {b}" if dtype in FLOATS else f"{wins} ? {a} : {b}"
    if dtype in FLOATS:
        return _on_floats(op, dtype, args, own_functions)
    if dtype != BOOL and op not in ("equal", "less", "less_equal"):
        return f"({type_name(dtype)})({_on_integers(op, dtype, a, b)})"
    return f"!{a}" if op == "invert" else f"{a} {_INFIX[op]} {b}"


def _on_floats(op: str, dtype: DType, args: list[str], own_functions: frozenset[str]) -> str:
    a, b, suffix = args[0], args[-1], "f" if dtype == FLOAT32 else ""
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    if op == "remainder":
        return f"floored_{type_name(dtype)}({_on_floats('fmod', dtype, args, own_functions)}, {b})"
    if op == "negative":
        return f"-{a}"
    if op in ("order_key", "fma"):
        return f"{op}_{type_name(dtype)}({', '.join(args)})"
    wide = "" if dtype == FLOAT32 else "wide_"
    if op == "fmod" and wide + op in own_functions and b in _powers_of_two(dtype):
        return f"vector_{wide}fraction({a}, {b})"
    name = f"vector_{wide}{op.replace('arc', 'a')}" if wide + op in own_functions else _LIBRARY[op] + suffix
    return f"{name}({', '.join(args)})"


@functools.cache
def _powers_of_two(dtype: DType) -> frozenset[str]:
    """The literals from 1 up by which a division is exact."""
    return frozenset(literal(2.0**k, dtype) for k in range(65))


def _on_integers(op: str, dtype: DType, a: str, b: str) -> str:
    """The text of an integer primitive. Arithmetic is done unsigned, where overflow wraps in every compiler."""
    wrapping, signed = "(unsigned long long)" if dtype.itemsize == 8 else "(unsigned)", dtype.kind == "i"
    count = f"({b} & {8 * dtype.itemsize - 1})"
    match op:
        case "divide" | "remainder" | "fmod":
            width = "" if dtype.itemsize == 8 else "_int" if signed else "_unsigned"
            if signed:
                return f"{_SIGNED_DIVISIONS[op]}{width}({a}, {b})"
            if width:
                return f"{'divide' if op == 'divide' else 'leftover'}{width}({a}, {b})"
            return f"{b} == 0 ? 0 : {a} {'/' if op == 'divide' else '%'} {b}"
        case "power":
            return f"{'signed' if signed else 'unsigned'}_power({a}, {b})"
        case "negative":
            return f"0 - {wrapping}{a}"
        case "absolute":
            return f"{a} < 0 ? 0 - {wrapping}{a} : {wrapping}{a}" if signed else a
        case "invert":
            return f"~{a}"
        case "left_shift":
            return f"{wrapping}{a} << {count}"
        case "right_shift":
            return f"{a} >> {count}"
    return f"{wrapping}{a} {_INFIX[op]} {wrapping}{b}"


def _cast(source: DType, target: DType, a: str) -> str:
    if source in HALVES:
        return f"from_{source}({a})"
    if target in HALVES:
        return f"to_{target}({'narrow_double' if (source, target) == (FLOAT64, FLOAT16) else '(float)'}({a}))"
    if target == BOOL:
        return f"{a} != 0"
    if source == BOOL:
        return f"{a} ? ({type_name(target)})1 : ({type_name(target)})0"
    return f"({type_name(target)}){a}"


class ExpressionWriter:
    """A writer of expressions as a run of constant declarations. An axis that `axes` lacks stands at 0."""

    def __init__(
        self,
        variable: Callable[[Variable], str],
        pointer: Callable[[Buffer], str],
        own_functions: frozenset[str],
        axes: Mapping[int, str] | None = None,
        sizes: dict[str, str] | None = None,
    ) -> None:
        self.sizes = sizes
        """If formulas that no axis enters are to be computed ahead, their names by their text, in order."""
        self._variable, self._pointer, self._own_functions = variable, pointer, own_functions
        self._axes = {ATOMS[axis]: text for axis, text in (axes or {}).items()}
        self._names: dict[Expr, str] = {}
        self.lines: list[str] = []
        self.held: Mapping[Access, str] = {}
        """Elements that have been loaded already."""

    def at(self, axes: Mapping[int, str]) -> ExpressionWriter:
        return ExpressionWriter(self._variable, self._pointer, self._own_functions, axes, self.sizes)

    def with_variables(self, variable: Callable[[Variable], str]) -> ExpressionWriter:
        return ExpressionWriter(variable, self._pointer, self._own_functions)

    def assignment(self, targets: Sequence[Variable], values: Sequence[Expr]) -> str:
        """One statement, in which all the values are computed before any variable changes."""
        texts = list(map(self.value, values))
        if len(texts) > 1:
            self.lines += [f"const {type_name(op.dtype)} n{k} = {texts[k]};" for k, op in enumerate(targets)]
            texts = [f"n{k}" for k in range(len(texts))]
        stores = [f"{self._variable(op)} = {text};" for op, text in zip(targets, texts, strict=True)]
        return f"{{ {' '.join(self.lines + stores)} }}"

    def dim(self, dim: Dim) -> str:
        if not isinstance(dim, Sym):
            return integer(int(dim))
        lead = "(unsigned long long)" if dim.wraps and dim.symbols.isdisjoint(ATOMS) else ""
        terms = []
        for monomial, factor in dim.terms.items():
            if all(atom.args or atom.source is not None or atom in self._axes for atom in monomial):
                factors = [*map(self._atom, monomial), *([integer(factor)] if factor != 1 or not monomial else [])]
                terms.append(lead + " * ".join(factors))
        text = " + ".join(terms) or "0"
        return f"(long long)({text})" if lead else text if text.isalnum() else f"({text})"

    def _atom(self, atom: dims.Atom) -> str:
        if not atom.args:
            if atom.source is None:
                return self._axes[atom]
            name = self._variable(atom.source)
            return name if atom.source.dtype == np.int64 else f"(long long){name}"
        text = self._formula(atom)
        if self.sizes is None or not atom.symbols.isdisjoint(ATOMS):
            return text
        return self.sizes.setdefault(text, f"size{len(self.sizes)}")

    def _formula(self, atom: dims.Atom) -> str:
        args = list(map(self.dim, atom.args))
        if atom.op in ("less", "equal"):
            return f"(long long)({args[0]} {_INFIX[atom.op]} {args[1]})"
        if atom.op == "floor_divide" and isinstance(by := atom.args[1], int) and by > 0 and by.bit_count() == 1:
            return f"({args[0]} >> {by.bit_length() - 1})"
        if atom.op in ("minimum", "maximum") and all(map(dims.is_condition, atom.args)):
            return f"({args[0]} {'&' if atom.op == 'minimum' else '|'} {args[1]})"
        return "(long long)({} ? {} : {})".format(*args) if atom.op == "select" else f"{atom.op}({', '.join(args)})"

    def element(self, access: Access) -> str:
        indirect = f" + {self.value(access.indirect)}" if access.indirect else ""
        return f"{self._pointer(access.buffer)}[{self.dim(access.offset)}{indirect}]"

    def value(self, root: Expr) -> str:
        for node in () if root in self._names else walk([root], into_arms=False):
            if node.op == "literal":
                self._names[node] = literal(node.number, node.dtype)
            elif node.op == "variable":
                self._names[node] = self._variable(node.data)
            elif node.op == "if_less" and node not in self._names:
                self._names[node] = self._select(node)
            elif node not in self._names:
                text = self._spell(node)
                name = self._names[node] = f"t{len(self.lines)}"
                self.lines.append(f"const {type_name(node.dtype)} {name} = {text};")
        return self._names[root]

    def _select(self, node: Expr) -> str:
        """The name of an `if_less`. Each arm is a block, whose loads are made only if it is chosen."""
        position, bound, *arms = node.args
        name, known = f"t{len(self.lines)}", self._names
        self.lines.append(f"{type_name(node.dtype)} {name};")
        for head, arm in zip([f"if ({known[position]} < {known[bound]}) {{", "} else {"], arms, strict=True):
            self.lines.append(head)
            start, self._names = len(self.lines), dict(known)
            result = self.value(arm)
            self.lines[start:] = [f"  {line}" for line in (*self.lines[start:], f"{name} = {result};")]
        self.lines.append("}")
        self._names = known
        return name

    def _spell(self, node: Expr) -> str:
        if node.op == "index":
            return self.dim(node.data)
        if node.op == "load":
            return (self.held.get(node.access) or self.element(node.access)) + (" != 0" if node.dtype == BOOL else "")
        args = [self._names[arg] for arg in node.args]
        if node.op == "cast":
            return _cast(node.args[0].dtype, node.dtype, args[0])
        if node.op == "bit_cast":
            return from_slot(node.dtype, to_slot(node.args[0].dtype, args[0]))
        return operation(node.op, node.args[-1].dtype, args, self._own_functions)


def scalar_writer(
    variable: Callable[[Variable], str], pointer: Callable[[Buffer], str], own_functions: frozenset[str]
) -> ExpressionWriter:
    """A writer for code outside a vectorised loop. On one value, the C library beats all our functions but one."""
    return ExpressionWriter(variable, pointer, own_functions & {"tanh"})
