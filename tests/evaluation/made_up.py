"""Results folders with chosen scores, written without running a model."""

import kvcomp
from kvcomp.evaluation.results import store


def write_cell(folder, press, ratio, rows, benchmark="b", setting=None, costs=(), **cell):
    """`rows` are scores, or dicts of a row's fields."""
    writer, key = store.Writer(folder, {}), f"{benchmark} {setting} {press} {ratio} {cell}"
    config = {"seed": 0, "query_aware": False, "press": {"_target_": press}, **(setting or {})}
    names = {"cell": key, "setting": f"{benchmark} {setting}", "model": "m", "benchmark": benchmark}
    described = {"press": press, "ratio": ratio, "budget": None, "options": {}, "config": config}
    writer.write("cell", [names | described | cell])
    kept, records = 1 - (ratio or 0), []
    for number, row in enumerate(rows):
        usual = {"cell": key, "digest": f"{names['setting']} {number}", "sample_id": str(number)}
        usual |= {"context_id": str(number), "task": "t", "question": f"Question {number}?"}
        usual |= {"references": ["yes"], "details": {}, "prediction": f"{press} says {number}"}
        usual |= {"context_tokens": 100, "kept_fraction": kept, "cache_bytes": round(kept * 4e6)}
        records.append(usual | (row if isinstance(row, dict) else {"score": row}))
    digests = {row["sample_id"]: row["digest"] for row in records}
    writer.write("samples", [{"setting": names["setting"], "digests": digests, "complete": False}])
    writer.write("row", records)
    pairs = zip(digests.values(), costs, strict=False)
    writer.write("cost", [{"cell": key, "digest": digest, **cost} for digest, cost in pairs])
    return writer.path


def results_of(folder, cells, **shared):
    """From `{(press, ratio): rows}`."""
    for (press, ratio), rows in cells.items():
        write_cell(folder, press, ratio, rows, **shared)
    return kvcomp.load_results(folder)
