"""Expressions over a recipe's variables. Python parses them, and nothing evaluates them but this."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sparsefn.recipes.documents import MAX_DEPTH, MAX_VALUES, Items, Map, line_of, walk, with_items
from sparsefn.recipes.errors import RecipeError, unknown_name

MAX_LENGTH, LARGEST = 400, 1e18
OURS, SPARSEML = re.compile(r"=(.*)", re.S), re.compile(r"\s*eval\((.*)\)\s*", re.S)

_FAILURES = (SyntaxError, ArithmeticError, ValueError, TypeError, RecursionError, MemoryError)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floats, so that no power takes long
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (abs, float, int, max, min, math.ceil, math.floor)},
    "round": lambda value, digits=None: round(value, digits and max(-20, min(20, digits))),
}


class UndefinedVariable(RecipeError):
    """A variable that the caller may yet give."""


def expressions_in(node: Any, syntax: re.Pattern[str]) -> Iterator[str]:
    for text in walk(node):
        if isinstance(text, str) and (found := syntax.fullmatch(text)):
            yield found[1]


def used_variables(document: Map, syntax: re.Pattern[str]) -> set[str]:
    """Returns the names that an override can act through: those in expressions, and aliased ones."""
    return {*re.findall(r"\w+", " ".join(expressions_in(document, syntax))), *document.aliased}


class Variables:
    """Values by name, which may be expressions over each other, written as `syntax` matches."""

    def __init__(
        self, given: Mapping[Any, Any], syntax: re.Pattern[str], *, deferring: bool = False
    ) -> None:
        self.given, self.syntax, self.deferring = given, syntax, deferring
        self._known: dict[str, Any] = {}
        self._open: list[str] = []
        self._values = 0

    def resolve(self, node: Any, line: int | None = None) -> Any:
        """Returns `node` with each expression worked out.

        If `deferring`, an expression with an undefined variable is kept, in our own syntax.
        """
        self._values += 1
        if self._values > 4 * MAX_VALUES:
            raise RecipeError(
                f"with its variables it holds over {MAX_VALUES:,} values, the limit", line
            )
        if isinstance(node, dict):
            items = {
                self._key(k, line): self.resolve(v, line_of(node, k) or line)
                for k, v in node.items()
            }
            if len(items) < len(node):
                raise RecipeError("two keys work out to one value, which would drop an entry", line)
            return with_items(node, items)
        if isinstance(node, list):
            lines = [line_of(node, at) or line for at in range(len(node))]
            return Items(map(self.resolve, node, lines), lines)
        if not (isinstance(node, str) and (found := self.syntax.fullmatch(node))):
            return node
        try:
            return self._evaluated(found[1].strip(), line)
        except UndefinedVariable:
            if self.deferring and not self._open:
                return f"={found[1].strip()}"
            raise

    def _key(self, key: Any, line: int | None) -> Any:
        if isinstance(key := self.resolve(key, line), dict | list):
            raise RecipeError("a key must be a name or a number", line)
        return key

    def _evaluated(self, text: str, line: int | None) -> Any:
        if len(text) > MAX_LENGTH:
            raise RecipeError(
                f"an expression is longer than {MAX_LENGTH} characters, the limit", line
            )
        try:
            tree = ast.parse(text, mode="eval").body
            if isinstance(tree, ast.Name):  # which may hold a list or a word, and counts again
                return self.resolve(self._variable(tree.id, line), line)
            return self._number(tree, line)
        except RecipeError:
            raise
        except _FAILURES as error:
            raise RecipeError(f"{text!r} cannot be worked out: {error}", line) from None

    def _variable(self, name: str, line: int | None) -> Any:
        if name not in self.given:
            error = unknown_name("variable", name, self.given, None)
            raise UndefinedVariable(
                f"{error} Define it, or pass {name}=... when you load the recipe.", line
            )
        if name in self._open or len(self._open) > MAX_DEPTH:
            raise RecipeError(
                f"{name!r} depends on itself, or on a chain of over {MAX_DEPTH} variables", line
            )
        if name not in self._known:
            self._open.append(name)
            try:
                self._known[name] = self.resolve(
                    self.given[name], line_of(self.given, name) or line
                )
            finally:
                self._open.pop()
        return self._known[name]

    def _number(self, node: ast.expr, line: int | None) -> Any:
        value: Any
        match node:
            case ast.Constant(value):
                pass
            case ast.Name(name):
                value = self._variable(name, line)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                value = _OPERATORS[type(sign)](self._number(left, line), self._number(right, line))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                value = _OPERATORS[type(sign)](self._number(operand, line))
            case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
                value = _FUNCTIONS[name](*(self._number(operand, line) for operand in operands))
            case _:
                raise ValueError(
                    f"only numbers, variables, arithmetic and {', '.join(_FUNCTIONS)} are allowed"
                )
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and abs(value) <= LARGEST):
            raise ValueError(f"{ast.unparse(node)} is no number below {LARGEST:g}")
        return value
