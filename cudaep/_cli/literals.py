"""The values that people type on a command line: JSON's, Python's, and arrays as NumPy prints them."""

from __future__ import annotations

import json
import math
import re
from decimal import Decimal
from typing import Any

_TOKEN = re.compile(r"""[][(),]|"(?:[^"\\]|\\.)*"|'[^']*'|[^][(),\s]+""")
_CLOSING = {"[": "]", "(": ")"}
_WORDS = {"true": True, "false": False, "null": None}

_GROUP_OF_DIGITS = re.compile(r"[0-9],0[0-9]")
"""The second number of a list is never written as in 1,000 or 0,01."""


def parse(text: str, is_exact: bool = False) -> Any:
    """A number, a bool, a string, or nested lists of them. Raises ValueError, with a hint if there is one.

    With `is_exact`, a number with a point or an exponent is a `Decimal`, since a float would round a large integer.
    """
    lists: list[list[Any]] = [[]]
    closing: list[str] = []
    may_end_item = False
    for match in _TOKEN.finditer(text):
        if (token := match[0]) in _CLOSING:
            lists.append([])
            closing.append(_CLOSING[token])
        elif closing and token == closing[-1]:
            closing.pop()
            lists[-2].append(lists.pop())
        elif token == ",":
            if not closing or _GROUP_OF_DIGITS.match(text, match.start() - 1):
                raise ValueError("write a list in brackets, and a number without commas, as in 1_000.5")
            if not may_end_item:
                raise ValueError("a comma has no value before it")
        else:
            lists[-1].append(_scalar(token, is_exact))
        may_end_item = token not in ("[", "(", ",")
    if closing:
        raise ValueError("a bracket is not closed; put a list that has spaces in quotes")
    if len(lists[0]) != 1:
        raise ValueError
    return lists[0][0]


def _scalar(token: str, is_exact: bool) -> Any:
    if token[0] == '"':
        return json.loads(token)
    if len(token) > 1 and token[0] == token[-1] == "'":
        return token[1:-1]
    if token.lower() in _WORDS:
        return _WORDS[token.lower()]
    try:
        numerator, slash, denominator = token.replace("\N{MINUS SIGN}", "-").partition("/")
        number = _number(numerator) / Decimal(_number(denominator)) if slash else _number(numerator)
        if is_exact or isinstance(number, int):
            return number
        rounded = float(number)
    except (ValueError, ArithmeticError):
        raise ValueError from None
    if math.isinf(rounded) and number.is_finite():
        raise ValueError("it is too large for a float")
    return rounded


def _number(token: str) -> int | Decimal:
    if re.fullmatch(r"[-+]?(0[xXoObB]\w+|[1-9][0-9_]*|0)", token):
        return int(token, 0)
    float(token)  # Decimal takes more than numbers, such as "nan7".
    return Decimal(token)
