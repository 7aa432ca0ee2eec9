import pytest

from tests.evaluation.made_up import write_cell


@pytest.fixture
def write(tmp_path):
    """Store a cell with a row for each prediction, and return the file that they went to."""

    def write(predictions, press="knorm", ratio=0.5, options=None, score=1.0):
        same = {
            "score": score,
            "kept_fraction": 0.25,
            "cache_bytes": 8,
            "press_changed_nothing": False,
        }
        rows = [same | {"prediction": prediction} for prediction in predictions]
        return write_cell(tmp_path, press, ratio, rows, options=options or {})

    return write
