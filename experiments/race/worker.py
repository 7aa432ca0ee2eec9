"""One side of the race, in a process of its own. It runs in kvpress's environment too.

It loads its model once, and then runs the workloads that the runner sends.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

from experiments.race import host, selection, turns
from experiments.race.installs import check_imported_from
from experiments.race.job import OUR_SIDES, Entry, Job
from experiments.race.pipeline import answer, batch, operations, prefill
from experiments.race.side import Side
from experiments.race.sweep import sweep

_KINDS = {
    "added_to_context": host.added_to_context,
    "added_to_step": host.added_to_step,
    "answer": answer,
    "attention": selection.attention,
    "batch": batch,
    "operations": operations,
    "outside_model": host.outside_model,
    "prefill": prefill,
    "selection_operations": selection.operations,
    "sweep": sweep,
}


def serve(entry: Entry) -> None:
    side = Side(entry)
    assert turns.next_order() == "load"
    while True:
        if entry.side in OUR_SIDES:
            check_imported_from(Path(entry.folder))
        turns.reply()
        _run(side, Job(**turns.next_order()))


def _run(side: Side, job: Job) -> None:
    with suppress(turns.WorkloadOver):
        _KINDS[job.kind](Side(side.entry, job.layers) if job.layers else side, job)


if __name__ == "__main__":
    serve(Entry(**json.loads(sys.argv[1])))
