from types import SimpleNamespace

import pytest

from presses._weights import model_id, model_name


@pytest.mark.parametrize(
    "path", ["Qwen/Qwen3-8B", "/scratch/hub/models--Qwen--Qwen3-8B/snapshots/b968826d/"]
)
def test_a_snapshot_folder_has_the_name_of_its_repository(path):
    model = SimpleNamespace(name_or_path=path)
    assert (model_id(model), model_name(model)) == ("Qwen/Qwen3-8B", "Qwen3-8B")
