"""The verdict of slurm_loopback.sh: a requeued, sharded sweep equals a plain one."""

import json
import re
import sys
from pathlib import Path

import pandas as pd

import kvcomp


def main(sharded: Path, plain: Path) -> None:
    results = kvcomp.load_results(sharded)
    pd.testing.assert_frame_equal(results, kvcomp.load_results(plain))

    lines = [x for file in sharded.glob("records/*.jsonl") for x in file.read_text().splitlines()]
    written = sum(json.loads(line).get("kind") == "row" for line in lines)
    if written != len(results):
        sys.exit(f"{written} rows were computed for {len(results)} results.")

    logs = "".join(file.read_text() for file in sharded.glob("logs/*/.submitit/*/*.out"))
    requeued = len(re.findall(r"JOB \S+ ON .* DUE TO JOB REQUEUE", logs))
    found = [int(count) for count in re.findall(r"to compute, (\d+) stored", logs)]
    if not requeued or not any(found):
        sys.exit("No job was requeued halfway. Make the sweep longer.")
    print(
        f"{len(results)} rows equal those of a plain run, and none was computed twice. "
        f"Requeued jobs: {requeued}; rows that they found stored: {sum(found)}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
