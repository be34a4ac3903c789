"""The two output streams. Users' text is never read as markup or as escape codes."""

import re

from rich.console import Console

# Control codes drive a terminal, and the bidirectional marks reorder what it shows.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(value: object) -> str:
    """`value` as text, with every control code but the newline spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def complain(message: object) -> None:
    err.print(f"error: {plain(message)}", style="red", soft_wrap=True)
