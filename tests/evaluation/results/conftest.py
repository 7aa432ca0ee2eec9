import pytest

from kvcomp.evaluation.results import store


@pytest.fixture
def write(tmp_path):
    """Store a cell with a row for each prediction, and return the file that they went to."""

    def write(predictions, press="knorm", ratio=0.5, options=None, score=1.0):
        writer, key = store.Writer(tmp_path, {}), f"{press} {ratio} {options}"
        names = {"cell": key, "setting": "s", "model": "m", "benchmark": "b", "press": press}
        config = {"seed": 0, "query_aware": False}
        described = {"ratio": ratio, "budget": None, "options": options or {}, "config": config}
        writer.write("cell", [names | described])
        ids = [str(number) for number in range(len(predictions))]
        digests = dict(zip(ids, ids, strict=True))
        writer.write("samples", [{"setting": "s", "digests": digests, "complete": False}])
        same = {"cell": key, "task": "t", "score": score, "kept_fraction": 0.25, "cache_bytes": 8}
        rows = [
            same | {"digest": x, "sample_id": x, "context_id": x, "prediction": prediction}
            for x, prediction in zip(ids, predictions, strict=True)
        ]
        writer.write("row", rows)
        return writer.path

    return write
