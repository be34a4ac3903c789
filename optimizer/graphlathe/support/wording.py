"""Pieces of error messages."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from graphlathe.errors import GraphlatheError

_MOST_MISTAKES = 20


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelled name."""
    choices = list(known)
    if close := get_close_matches(name.lower(), choices, 1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices)}" if 0 < len(choices) <= 25 else "check its spelling"


def cause(mistake: Any) -> str:
    """What one of a pydantic error's `errors()` says."""
    return str(mistake["msg"]).removeprefix("Value error, ")


def dotted(place: Sequence[Any]) -> str:
    return ".".join(map(str, place))[:200]


def mistakes(error: Any, name: Callable[[Sequence[Any]], str] = dotted) -> str:
    """A line for each mistake in a pydantic error, with the `name` of its place."""
    found = error.errors()[:_MOST_MISTAKES]
    return "\n".join(": ".join(filter(None, [name(item["loc"]), cause(item)])) for item in found)


def root_cause(error: BaseException) -> str:
    """The reason in a line. Exporters wrap it in pages of advice."""
    while error.__cause__ and not isinstance(error, GraphlatheError):
        error = error.__cause__
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, GraphlatheError) else f"{type(error).__name__}: {text}"
