"""How many earlier tokens' queries and hidden states a decoding press has to keep.

A built-in press declares `_queries_read`: how many of the newest tokens' queries or hidden states
its own code reads, apart from the presses inside it. One that declares nothing may read them all.
A declaration is not inherited, since a subclass may read more than its base.
"""

from kvcomp import Press


def needed_lookback(press: Press, limit: int) -> int:
    """The earlier tokens that `press` and the presses inside it read, up to `limit`."""
    most = 0
    for part in press.walk():
        if not part._sets("_queries_read"):
            return limit
        most = max(most, part._queries_read)  # type: ignore[attr-defined]
    return min(max(most - 1, 0), limit)  # the current call brings at least one token of its own
