"""Which of a folder's questions the benchmark still gives, where `limit` shows only some."""

import logging
from collections.abc import Callable, Mapping, Sequence

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.identity import sample_digest

log = logging.getLogger(__name__)


def still_given(
    stored: Mapping[str, str],
    asked: Mapping[str, str],
    draw: Callable[[int | None], Sequence[Sample]],
) -> dict[str, str]:
    """Of `stored`, those that are unchanged. Both map ids to digests; `draw` takes a limit."""
    given = dict(asked)
    # A higher limit only adds samples, so unchanged data is confirmed without preparing it all.
    for limit in (len(stored), None):
        if stored.keys() <= given.keys():
            break
        try:
            given = {x.id: sample_digest(x) for x in draw(limit) if x.id in stored} | given
        except ValueError as error:
            log.warning(f"The stored questions beyond the limit cannot be checked. {error}")
            break
    kept = {name: digest for name, digest in stored.items() if given.get(name) == digest}
    if len(kept) < len(stored):
        log.warning(
            f"{len(stored) - len(kept)} stored questions are no longer in the data as they were. "
            "Their rows stay on disk, and are left out of the results."
        )
    return kept
