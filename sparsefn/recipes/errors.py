"""The error for a mistake in a recipe, which carries its line."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import Any


class RecipeError(ValueError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem if line is None else f"line {line}: {problem}")
        self.line = line


def unknown_name(what: str, name: Any, known: Iterable[Any], line: int | None) -> RecipeError:
    """Returns the error that says `name` is no `what`, and suggests the nearest known name."""
    folded = {str(other).casefold(): str(other) for other in known}
    close = difflib.get_close_matches(str(name)[:100].casefold(), folded, 1, 0.0)
    hint = f"The nearest name is {folded[close[0]]!r}." if close else "There are none."
    return RecipeError(f"{str(name)[:100]!r} is no {what}. {hint}", line)


@contextlib.contextmanager
def at_line(line: int | None, owner: str) -> Iterator[None]:
    """Gives a line to whatever error a wrong setting of `owner` causes."""
    try:
        yield
    except RecipeError as error:
        if error.line is not None or line is None:
            raise
        raise type(error)(str(error), line) from None
    except ValueError as error:
        raise RecipeError(f"in {owner}, {error}", line) from error
    except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise RecipeError(
            f"a setting of {owner} has the wrong type or is missing ({error})", line
        ) from error
