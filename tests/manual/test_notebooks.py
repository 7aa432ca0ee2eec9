import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.manual, pytest.mark.real]
NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"
# For each notebook: the plots that it draws, and words that its outputs must hold.
EXPECTED = {
    "1_quick_start": (0, ["4817", "Biscuit", "Kept by"]),
    "2_your_own_press": (1, ["ada_mine", "prediction_notebook"]),
    "3_layers_and_heads": (3, ["Layer 20, KV head 1"]),
    "4_images_embeddings_chats": (0, ["data:image/png", "embedded tokens", "Biscuit"]),
    "5_analyse_a_sweep": (4, ["difference", "report.html"]),
    "6_condense_a_document": (1, ["times smaller", "4817", "Biscuit"]),
    "7_from_a_press_to_a_paper": (2, ["ReweightedPress passes", "Reweighted (ours)", "1/3 of the"]),
    "8_train_a_press": (1, ["Held-out KL", "% kept"]),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")))
def test_a_notebook_runs_from_top_to_bottom(name, tmp_path):
    def outputs():
        return [
            x for cell in json.loads(copy.read_text())["cells"] for x in cell.get("outputs", ())
        ]

    copy = Path(shutil.copy(NOTEBOOKS / f"{name}.ipynb", tmp_path))
    assert not outputs()
    command = [sys.executable, "-m", "jupyter", "execute", "--inplace", copy]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    plots, words = EXPECTED[name]
    assert sum("image/png" in output.get("data", {}) for output in outputs()) == plots
    assert [word for word in words if word not in json.dumps(outputs())] == []
