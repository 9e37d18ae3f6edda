"""The syntax tree of a function, checked to be that of the code that Python has loaded."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
import types
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

FunctionNode = ast.FunctionDef | ast.Lambda

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class SourceError(Exception):
    """A function's source cannot be had."""


@dataclass(frozen=True)
class Source:
    """A function's definition, and the lines of its file or cell."""

    file: str
    lines: tuple[str, ...]
    node: FunctionNode


_SOURCES: dict[int, Source] = {}
"""By the identity of the code, since equal code can come from two files."""


def source_of(function: types.FunctionType) -> Source:
    code = function.__code__
    if id(code) not in _SOURCES:
        try:
            source = _find(code, function.__globals__)
        except SourceError:
            linecache.checkcache(code.co_filename)  # The module may have been reloaded.
            source = _find(code, function.__globals__)
        _SOURCES[id(code)] = source
        weakref.finalize(code, _SOURCES.pop, id(code), None)
    return _SOURCES[id(code)]


def _find(code: types.CodeType, namespace: dict[str, Any]) -> Source:
    lines = tuple(linecache.getlines(code.co_filename, namespace))
    if not lines:
        raise SourceError(f"jit cannot read the source of {code.co_name}; define it in a file or a notebook's cell")
    stale = SourceError(f"the source of {code.co_name} has changed since it was loaded; reload its module")
    try:
        tree, compiled = _parse(lines)
    except (SyntaxError, ValueError):
        raise stale from None
    candidates = [
        x for x in _functions(compiled) if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    # pytest rewrites a function's assertions, and gives them names that no source can.
    is_rewritten = any(name.startswith("@py") for x in _functions(code) for name in x.co_names)
    same = [x for x in candidates if is_rewritten or _instructions(x) == _instructions(code)]
    nodes = [x for x in ast.walk(tree) if isinstance(x, FunctionNode) and same and _defines(x, same[0])]
    if not nodes:
        raise stale
    return Source(_title(code.co_filename), lines, nodes[-1])


def _title(file: str) -> str:
    """A file's name, or for a notebook's cell what its tracebacks show, such as `In[3]`."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    return named[1] if shell and (named := shell.compile.format_code_name(file)) else file


@functools.lru_cache(16)
def _parse(lines: tuple[str, ...]) -> tuple[ast.Module, types.CodeType]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse("".join(lines))
        return tree, compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _functions(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _functions(constant)


def _instructions(code: types.CodeType) -> list[Any]:
    """What some code does, without what depends on how the rest of its file was compiled, as a cell's is in parts."""
    found: list[Any] = [code.co_varnames]
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType):
            found.append(_instructions(each.argval))
        elif each.opcode in dis.hasjrel:
            found.append(each.opname)
        elif each.opname not in ("PUSH_NULL", "NOP", "EXTENDED_ARG", "CACHE"):
            found.append(
                (
                    each.opname.replace("METHOD", "ATTR"),
                    each.argval
                    if each.opcode in dis.hasconst and isinstance(each.argval, frozenset)
                    else repr(each.argval),
                )
            )
    return found


def _defines(node: FunctionNode, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return (node.name, min([node.lineno, *(x.lineno for x in node.decorator_list)])) == (
            code.co_name,
            code.co_firstlineno,
        )
    # A line can hold several lambdas. The right one is the innermost whose body holds all the code.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if None not in (a, b, c, d) and (c, d) != (0, 0)]
    return (code.co_name, node.lineno) == ("<lambda>", code.co_firstlineno) and all(
        start <= x and y <= end for x, y in spans
    )


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """Some nodes and those below them, but not those inside a function or a class that they define."""
    for node in roots:
        yield node
        if not isinstance(node, _SCOPES):
            yield from own_nodes(*ast.iter_child_nodes(node))


def parameters(node: FunctionNode) -> list[str]:
    given = node.args
    return [x.arg for x in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if x]


def body_of(node: FunctionNode) -> list[ast.stmt]:
    """A function's statements, of which the last is a return."""
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return [*node.body, ast.copy_location(ast.Return(None), node.body[-1])]


def local_names(node: FunctionNode) -> set[str]:
    nodes = list(own_nodes(*body_of(node)))
    inner = {x for each in nodes if isinstance(each, ast.comprehension) for x in ast.walk(each.target)}
    names = {x.id for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load) and x not in inner}
    names |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    names |= {(x.asname or x.name).partition(".")[0] for x in nodes if isinstance(x, ast.alias)}
    outer = {name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names}
    return names.difference(outer).union(parameters(node))


def always_jumps(block: list[ast.stmt]) -> bool:
    """Whether no path reaches the end of some statements."""
    if not block:
        return False
    if isinstance(last := block[-1], ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def has_break(block: list[ast.stmt]) -> bool:
    """Whether a loop's body can leave that loop by `break`."""
    for node in block:
        if isinstance(node, ast.Break):
            return True
        inner = node.orelse if isinstance(node, ast.For | ast.While) else []
        inner = [*node.body, *getattr(node, "orelse", ())] if isinstance(node, ast.If | ast.With) else inner
        if has_break(inner):
            return True
    return False


def has_return(block: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return) for node in own_nodes(*block))
