"""The interpreter of statements, and the functions that it calls by interpreting them."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cudaep._jit.control.flow import Condition, branch, loop, select
from cudaep._jit.control.iteration import Stream, for_each, source_of
from cudaep._jit.control.merging import Variable
from cudaep._jit.library.language import operators, records, subscripts
from cudaep._jit.library.language.attributes import get_attribute
from cudaep._jit.library.registry import call
from cudaep._jit.objects.containers import Dict, List
from cudaep._jit.objects.conversion import Opaque, as_constant, truth
from cudaep._jit.objects.unions import UNBOUND, UNUSED, FirstTrip, Union, bound, tag_of
from cudaep._jit.python import syntax
from cudaep._jit.python.expressions import OPERATORS, Expressions
from cudaep._jit.python.frames import Frame
from cudaep._jit.python.syntax import FunctionNode, Source
from cudaep._jit.tensors.tensor import equal, tensor
from cudaep._jit.trace import Place, Raised, Refusal, current

_NO_JUMP, _CONTINUE, _BREAK, _RETURN = range(4)

_MOST_NESTED_CALLS = 16


@dataclass(frozen=True, eq=False)
class Function(Opaque):
    """A function of Python's that is inlined wherever it is called. `default` gives a parameter's default value."""

    source: Source
    node: FunctionNode
    parent: Frame | None
    beyond: Callable[[str], Any]
    default: Callable[[str], Any]
    description = "a function"

    def call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        try:
            given = _signature(self.node).bind(*arguments, **keywords)
        except TypeError as error:
            raise Raised.like(error) from None
        given.apply_defaults()
        values = {name: self.default(name) if x is UNUSED else x for name, x in given.arguments.items()}
        if self.node.args.kwarg:
            values[self.node.args.kwarg.arg] = Dict(values[self.node.args.kwarg.arg])
        return self.run(values, current().place)

    def run(self, values: dict[str, Any], caller: Place | None) -> Any:
        """The result for a value of each parameter."""
        if caller is not None and caller.depth >= _MOST_NESTED_CALLS:
            raise Refusal("jit cannot express recursion whose depth shows only at run time; write a loop")
        frame = Frame(syntax.local_names(self.node), self.source, self.parent, self.beyond)
        for name, value in values.items():
            frame.set(name, value)
        interpreter = Statements(frame, caller)
        interpreter.block(syntax.body_of(self.node))
        result = bound(interpreter.result.get(), "the result")
        if caller is not None:
            current().move_to(caller)
        return result


def _defaults(given: ast.arguments) -> dict[str, ast.expr]:
    positional = zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1], strict=False)
    pairs = [*list(positional)[::-1], *zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    return {x.arg: default for x, default in pairs if default is not None}


def _signature(node: FunctionNode) -> inspect.Signature:
    given, kinds, defaults = node.args, inspect.Parameter, _defaults(node.args)
    groups = (
        (kinds.POSITIONAL_ONLY, given.posonlyargs),
        (kinds.POSITIONAL_OR_KEYWORD, given.args),
        (kinds.VAR_POSITIONAL, [given.vararg]),
        (kinds.KEYWORD_ONLY, given.kwonlyargs),
        (kinds.VAR_KEYWORD, [given.kwarg]),
    )
    return inspect.Signature(
        [
            kinds(x.arg, kind, default=UNUSED if x.arg in defaults else kinds.empty)
            for kind, own in groups
            for x in own
            if x
        ]
    )


class Statements(Expressions):
    """What runs the statements of one call.

    A `break`, a `continue` or a `return` only sets the variable `jump`, and the statements after it run if that is not
    set. So a jump under a run-time condition is merged like any other assignment.
    """

    def __init__(self, frame: Frame, caller: Place | None) -> None:
        super().__init__(frame, caller)
        self.jump, self.result = Variable("", _NO_JUMP), Variable("", UNUSED)

    def define(self, node: FunctionNode) -> Function:
        defaults = {name: self.visit(x) for name, x in _defaults(node.args).items()}
        return Function(self.frame.source, node, self.frame, self.frame.beyond, defaults.__getitem__)

    def block(self, statements: list[ast.stmt]) -> None:
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            if isinstance(statement, ast.If) and syntax.always_jumps(statement.body) and rest:
                # The rest goes into the other branch, and so needs no test of its own.
                return self._if(statement, statement.body, [*statement.orelse, *rest])
            if isinstance(statement, ast.If) and syntax.always_jumps(statement.orelse) and rest:
                return self._if(statement, [*statement.body, *rest], statement.orelse)
            self.visit(statement)
            if self.jump.get() is not _NO_JUMP:
                if rest:
                    self._unless_jumped(functools.partial(self.block, rest))
                break
        return None

    def _unless_jumped(self, then: Callable[[], Any], otherwise: Any = None, most: int = _NO_JUMP) -> Any:
        def go_on() -> Any:
            self.jump.set(_NO_JUMP)
            return then()

        return branch(tensor(self.jump.get()) <= most, go_on, lambda: otherwise)

    def _if(self, node: ast.If, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        condition = self.test(node.test)
        self.move_to(node)
        branch(condition, lambda: self.block(then), lambda: self.block(otherwise))

    def visit_If(self, node: ast.If) -> None:
        self._if(node, node.body, node.orelse)

    def _trip(self, node: ast.For | ast.While, test: Callable[[], Condition]) -> Condition:
        """Run a loop's body, and say whether the loop goes on."""
        self.jump.set(_NO_JUMP)
        self.block(node.body)
        self.move_to(node)
        if not (syntax.has_break(node.body) or syntax.has_return(node.body)):
            self.jump.set(_NO_JUMP)
        return truth(self._unless_jumped(test, False, _CONTINUE))

    def _after_loop(self, node: ast.For | ast.While, can_run_out: bool) -> None:
        self.move_to(node)
        jump, has_break = self.jump.get(), syntax.has_break(node.body)
        if not can_run_out and not has_break and syntax.has_return(node.body):
            return self.jump.set(_RETURN)

        def left() -> None:
            self.jump.set(select(equal(jump, _RETURN), _RETURN, _NO_JUMP) if syntax.has_return(node.body) else _NO_JUMP)

        if node.orelse and can_run_out:
            return branch(equal(jump, _NO_JUMP), lambda: (self.jump.set(_NO_JUMP), self.block(node.orelse))[1], left)  # type: ignore[no-any-return,func-returns-value]
        return left()

    def visit_For(self, node: ast.For) -> None:
        items = source_of(self.values(node, [node.iter])[0])

        def body(item: Any) -> Condition:
            self.move_to(node)
            self.assign(node.target, item)
            return self._trip(node, lambda: True)

        names = (x.id for x in ast.walk(node.target) if isinstance(x, ast.Name))
        for_each(items, body, f"for {', '.join(names)}")
        self._after_loop(node, isinstance(items, Stream) or items.count is not None)

    def visit_While(self, node: ast.While) -> None:
        going = self.test(node.test)
        self.move_to(node)
        loop(None, going, lambda _: self._trip(node, lambda: self.test(node.test)), "while")
        self._after_loop(node, not (isinstance(node.test, ast.Constant) and node.test.value))

    def visit_Break(self, node: ast.Break) -> None:
        self.jump.set(_BREAK)

    def visit_Continue(self, node: ast.Continue) -> None:
        self.jump.set(_CONTINUE)

    def visit_Return(self, node: ast.Return) -> None:
        self.result.set(self.values(node, [node.value])[0])
        self.jump.set(_RETURN)

    def visit_Raise(self, node: ast.Raise) -> None:
        raise Raised(
            f"the function raises {ast.unparse(node.exc)}" if node.exc else "RuntimeError: nothing to raise again"
        )

    def visit_Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            raise Raised(f"AssertionError: {ast.unparse(node.msg or node.test)}")

        if __debug__:
            condition = self.test(node.test)
            self.move_to(node)
            branch(condition, lambda: None, fail)

    def visit_Pass(self, node: ast.Pass | ast.Nonlocal) -> None:
        pass

    visit_Nonlocal = visit_Pass

    def visit_Global(self, node: ast.Global) -> None:
        self.frame.globals.update(node.names)

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _split(self, node: ast.Assign | ast.AugAssign, target: ast.expr) -> bool:
        """Run an update such as `total += x` on two paths, if its variable may still be the number that it began as."""
        if not isinstance(target, ast.Name) or not isinstance(held := self.frame.peek(target.id), Union):
            return False
        reads = (isinstance(x, ast.Name) and x.id == target.id for x in ast.walk(node.value))
        starts = [x for x in held.constants if isinstance(x, FirstTrip) and x.number is not None]
        if not starts or not (isinstance(node, ast.AugAssign) or any(reads)):
            return False

        def update(value: Any) -> None:
            self.frame.set(target.id, value)
            self.visit(node)

        current().accumulated.add(first := min(starts, key=tag_of))
        rest = replace(held, constants=held.constants - {first})
        branch(held.holds(first), lambda: update(first.number), lambda: update(rest))
        return True

    def visit_Assign(self, node: ast.Assign) -> None:
        if self._split(node, node.targets[0]):
            return
        (value,) = self.values(node, [node.value])
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        function, target = OPERATORS[type(node.op)], node.target
        if self._split(node, target):
            return None
        if isinstance(target, ast.Subscript):
            container, index = self.values(node, [target.value, target.slice])
            return subscripts.operate_on_item(function, container, index, lambda: self.values(node, [node.value])[0])
        if not isinstance(target, ast.Attribute):
            return self.assign(target, operators.operate_in_place(function, *self.values(node, [target, node.value])))
        old = get_attribute(owner := self.values(node, [target.value])[0], target.attr)
        new = operators.operate_in_place(function, old, self.values(node, [node.value])[0])
        return None if new is old else records.set_attribute(owner, target.attr, new)

    def visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.frame.set(target.id, UNBOUND)
            elif isinstance(target, ast.Subscript) and isinstance(owner := self.visit(target.value), List | Dict):
                get_attribute(owner, "pop").call([self.visit(target.slice)], {})
            else:
                raise Refusal("jit can delete only a variable or one item; make a new value without it")

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators, function = self.values(node, node.decorator_list), self.define(node)
        self.frame.set(node.name, functools.reduce(lambda x, y: call(y, [x], {}), decorators[::-1], function))

    def visit_Import(self, node: ast.Import) -> None:
        for each in node.names:
            module = current().outside.module(each.name)
            top = each.name.partition(".")[0]
            self.frame.set(each.asname or top, module if each.asname else current().outside.module(top))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = current().outside.module("." * node.level + (node.module or ""))
        for each in node.names:
            self.frame.set(each.asname or each.name, get_attribute(module, each.name))

    def visit_With(self, node: ast.With) -> None:
        for item in node.items:
            made = item.context_expr
            if not (isinstance(made, ast.Call) and self.visit(made.func) is np.errstate and item.optional_vars is None):
                raise Refusal("jit takes `with` only for np.errstate; move it out of the function")
            if "raise" in as_constant(tuple(self.values(node, [x.value for x in made.keywords])), "np.errstate"):
                raise Refusal("jit cannot raise for a floating-point error; use .run(check_finite=True)")
        self.block(node.body)
