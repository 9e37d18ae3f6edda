"""The interpreter of expressions."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cudaep._jit.control.flow import Condition, branch
from cudaep._jit.control.iteration import (
    MOST_LISTED,
    MOST_UNROLLED,
    Body,
    Items,
    Iterator,
    Stream,
    for_all,
    for_each,
    source_of,
    unpacked,
)
from cudaep._jit.control.merging import Variable
from cudaep._jit.control.writes import append
from cudaep._jit.library.language import lists, operators, records, subscripts
from cudaep._jit.library.language.attributes import get_attribute
from cudaep._jit.library.registry import call
from cudaep._jit.objects.containers import Dict, List
from cudaep._jit.objects.conversion import as_constant, truth
from cudaep._jit.objects.unions import definite
from cudaep._jit.python import syntax
from cudaep._jit.python.frames import Frame
from cudaep._jit.python.syntax import FunctionNode
from cudaep._jit.tensors.shapes import Length
from cudaep._jit.tensors.tensor import Tensor
from cudaep._jit.trace import Place, Raised, Refusal, current

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.MatMult: operator.matmul,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}

_YIELD = "a generator; append to a list, and return that"
_REFUSED: dict[type, str] = {
    ast.Set: "a set; use a tuple, or an array of bools",
    ast.SetComp: "a set; use a list, or an array of bools",
    ast.Yield: _YIELD,
    ast.YieldFrom: _YIELD,
    ast.Try: "`try`; test the condition with `if`",
    ast.Match: "`match`; use `if` and `elif`",
    ast.ClassDef: "a class; use tuples, or a dict with constant keys",
}


class Expressions:
    """What evaluates expressions in a `frame`, for a call from the place `caller`."""

    def __init__(self, frame: Frame, caller: Place | None) -> None:
        self.frame, self.caller = frame, caller

    def define(self, node: FunctionNode) -> Any:
        """The function that a `def` or a `lambda` makes."""
        raise NotImplementedError

    def move_to(self, node: ast.expr | ast.stmt) -> None:
        source = self.frame.source
        current().move_to(Place(source.file, node.lineno, source.lines[node.lineno - 1].strip(), self.caller))

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        self.move_to(node)
        if (visitor := getattr(self, f"visit_{type(node).__name__}", None)) is None:
            raise Refusal(f"jit cannot express {_REFUSED.get(type(node), 'this; move it out of the function')}")
        return visitor(node)

    def values(self, parent: ast.expr | ast.stmt, nodes: Sequence[ast.expr | None]) -> list[Any]:
        """The operands of a node, with starred ones unpacked."""
        found: list[Any] = []
        for node in nodes:
            found += unpacked(self.visit(node.value)) if isinstance(node, ast.Starred) else [node and self.visit(node)]
        self.move_to(parent)
        return found

    def test(self, node: ast.expr) -> Condition:
        """The truth of an expression, whose operands then need no common type."""
        if isinstance(node, ast.BoolOp):
            return truth(self._short_circuit(node.op, node.values, self.test))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return truth(operators.negation(self.test(node.operand)))
        return truth(self.visit(node))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.set(target.id, value)
        elif isinstance(target, ast.Subscript):
            subscripts.set_item(*self.values(target, [target.value, target.slice]), value)  # type: ignore[call-arg]
        elif isinstance(target, ast.Tuple | ast.List):
            targets = [x.value if isinstance(x, ast.Starred) else x for x in target.elts]
            star = next((k for k, x in enumerate(target.elts) if isinstance(x, ast.Starred)), None)
            items = unpacked(value, len(targets) if star is None else None)
            if star is not None:
                if (end := len(items) - len(targets) + star + 1) < star:
                    raise Raised("ValueError: not enough values to unpack")
                items = (*items[:star], List(items[star:end]), *items[end:])
            for each, item in zip(targets, items, strict=True):
                self.assign(each, item)
        else:
            assert isinstance(target, ast.Attribute)
            records.set_attribute(self.values(target, [target.value])[0], target.attr, value)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self.frame.get(node.id)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.visit(node.value))
        return value

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.values(node, node.elts))

    def visit_List(self, node: ast.List) -> Any:
        return List(tuple(self.values(node, node.elts)))

    def visit_Dict(self, node: ast.Dict) -> Any:
        entries: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            more = self.visit(value) if key is None else ((self.visit(key), self.visit(value)),)
            entries |= lists.dict_(more).contents()
        return Dict(entries)

    def visit_Slice(self, node: ast.Slice) -> Any:
        return slice(*self.values(node, [node.lower, node.upper, node.step]))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return subscripts.get_item(*self.values(node, [node.value, node.slice]))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return get_attribute(self.values(node, [node.value])[0], node.attr)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        a, b = self.values(node, [node.left, node.right])
        is_reciprocal = isinstance(node.op, ast.Pow) and isinstance(getattr(node.right, "op", None), ast.USub)
        if is_reciprocal and isinstance(b, Tensor) and all(map(operators.is_python_integer, (a, b))):
            # `10 ** -n` is meant to be a float, whereas `10 ** n` is not, though either may be both.
            power = functools.partial(operators.operate, operator.pow)
            return branch(b < 0, lambda: power(call(float, [a], {}), b), lambda: power(a, b))
        return operators.operate(OPERATORS[type(node.op)], a, b)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.test(node)
        return operators.operate(OPERATORS[type(node.op)], *self.values(node, [node.operand]))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node.op, node.values, self.visit)

    def _short_circuit(self, op: ast.boolop, nodes: Sequence[Any], evaluate: Callable[[Any], Any]) -> Any:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        rest = functools.partial(self._short_circuit, op, nodes[1:], evaluate)
        return branch(first, rest, lambda: first) if isinstance(op, ast.And) else branch(first, lambda: first, rest)

    def visit_Compare(self, node: ast.Compare) -> Any:
        operands = [self.visit(node.left)]

        def compare(position: int) -> Any:
            op, right = node.ops[position], node.comparators[position]
            if isinstance(right, ast.Set) and isinstance(op, ast.In | ast.NotIn):
                right = ast.copy_location(ast.Tuple(right.elts), right)
            operands[position + 1 :] = self.values(node, [right])
            a, b = operands[position], operands[position + 1]
            if type(op) in OPERATORS:
                return operators.operate(OPERATORS[type(op)], a, b)
            result = operators.is_same(a, b) if isinstance(op, ast.Is | ast.IsNot) else operators.contains(b, a)
            return operators.negation(result) if isinstance(op, ast.IsNot | ast.NotIn) else result

        return self._short_circuit(ast.And(), range(len(node.ops)), compare)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return branch(self.test(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        return self.define(node)

    def visit_Call(self, node: ast.Call) -> Any:
        function = self.visit(node.func)
        if function is super and not node.args:
            receiver = self.frame.get(syntax.parameters(self.frame.source.node)[0])
            return records.Super(self.frame.get("__class__"), receiver)
        if function is zip and len(node.args) == 1 and isinstance(only := node.args[0], ast.Starred):
            # The number of arguments need not be known.
            if columns := lists.transposed(rows := self.values(node, [only.value])[0]):
                return Iterator(columns)
            arguments = list(unpacked(rows))
        else:
            arguments = self.values(node, node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            (value,) = self.values(node, [keyword.value])
            more = lists.dict_(definite(value)).contents() if keyword.arg is None else {keyword.arg: value}
            if twice := keywords.keys() & more.keys():
                raise Raised(f"TypeError: the keyword argument `{min(twice)}` is given twice")
            keywords |= more
        return (records.make if records.can_make(function) else call)(function, arguments, keywords)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return "".join(self.values(node, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        value, specification = self.values(node, [node.value, node.format_spec])
        convert: Any = {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(node.conversion, lambda x: x)
        return format(convert(as_constant(value, "a value in a string")), specification or "")

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        result, source = List(()), self._generated(node, [node.elt])
        for_all(source, lambda item: append(result, item), _title(node), MOST_LISTED)
        return result

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return Iterator(self._generated(node, [node.elt]))

    def visit_DictComp(self, node: ast.DictComp) -> Any:
        result, source = Dict({}), self._generated(node, [node.key, node.value])
        for_all(source, lambda entry: subscripts.set_item(result, *entry), _title(node), MOST_UNROLLED)
        return result

    def _generated(self, node: Any, elements: list[ast.expr]) -> Items | Stream:
        """What a comprehension makes. As in Python, all but its first iterable is evaluated when an item is taken."""
        names = [x.id for each in node.generators for x in ast.walk(each.target) if isinstance(x, ast.Name)]
        inner = type(self)(Frame(names, self.frame.source, self.frame, self.frame.beyond), self.caller)
        first, *later = node.generators
        outermost = source_of(self.values(node, [first.iter])[0])

        def made() -> Any:
            place, values = current().place, inner.values(node, elements)
            current().move_to(place)
            return values[0] if len(values) == 1 else values

        if isinstance(outermost, Items) and not later and not first.ifs:

            def item(index: Length) -> Any:
                inner.assign(first.target, outermost.item(index))
                return made()

            return replace(outermost, item=item)

        def run(body: Body, name: str, most_unrolled: int) -> None:
            going = Variable("", True)

            def clause(position: int) -> None:
                if position == len(node.generators):
                    return going.set(body(made()))
                each = node.generators[position]

                def trip(item: Any) -> Any:
                    going.set(True)
                    inner.assign(each.target, item)
                    is_chosen = inner._short_circuit(ast.And(), each.ifs, inner.test) if each.ifs else True
                    branch(is_chosen, lambda: clause(position + 1), lambda: None)
                    return going.get()

                source = source_of(inner.visit(each.iter)) if position else outermost
                return for_each(source, trip, f"for {ast.unparse(each.target)}", most_unrolled)

            clause(0)

        return Stream(run)


def _title(node: ast.ListComp | ast.DictComp) -> str:
    return f"for {ast.unparse(node.generators[0].target)}"
