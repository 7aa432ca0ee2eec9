"""Why a cell that a folder seems to hold already is computed again."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kvcomp.evaluation.results.labels import flatten

log = logging.getLogger(__name__)

# The parts of a cell's key that change while the command stays the same.
_CAUSES = {
    "code": "kvcomp's code",
    "versions.torch": "the version of torch",
    "versions.transformers": "the version of transformers",
    "benchmark_version": "the benchmark's version",
    "model.fingerprint": "the model's weights or files",
    "model_edits": "the model's code, hooks or settings",
    "metric_fingerprint": "the metric",
    "benchmark_fingerprint": "the data or the benchmark's code",
    "model.dtype": "the model's dtype",
    "fingerprint": "the press's code or files",
}
_NOT_KEYED = {"versions.kvcomp"}


def log_reasons(cells: Sequence[Mapping[str, Any]], stored: Mapping[str, Any]) -> None:
    """`cells` are a job's, and `stored` the folder's by their ids, the oldest first."""
    earlier = [_facts(cell) for cell in reversed(list(stored.values()))]
    counts: Counter[str] = Counter()
    for facts in (_facts(cell) for cell in cells if cell["cell"] not in stored):
        changes = (_changes(facts, old) for old in earlier if old["name"] == facts["name"])
        explained = [changed for changed in changes if changed and changed <= _CAUSES.keys()]
        if explained:
            fewest = min(explained, key=len)
            counts[", ".join(text for key, text in _CAUSES.items() if key in fewest)] += 1
    for causes, count in counts.items():
        log.warning(
            f"{count} cells are computed again, as this has changed since their rows were stored: "
            f"{causes}. The old rows stay, under another `setting` or `press_options`."
        )


def _facts(cell: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "code": None,  # which early releases did not record
        **flatten(cell["config"]),
        "name": [cell.get(x) for x in ("press", "ratio", "budget", "byte_fraction", "bits")],
        "fingerprint": cell["options"].get("fingerprint"),
    }


def _changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> set[str]:
    """An option that only one of them has may have come with a release, and is passed over."""
    return {key for key in (new.keys() & old.keys()) - _NOT_KEYED if new[key] != old[key]}
