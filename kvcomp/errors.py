"""What errors share."""

import difflib
from collections.abc import Iterable


class UnsupportedError(NotImplementedError):
    """A model, cache or option that kvcomp cannot compute exactly, and so refuses."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence to add to a message, if a valid name is close."""
    close = difflib.get_close_matches(name, sorted(valid), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
