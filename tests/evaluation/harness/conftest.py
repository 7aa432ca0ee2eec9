import json
import logging
from importlib.util import find_spec
from unittest import mock

import datasets
import huggingface_hub
import pytest
import yaml

from tests.evaluation.harness.texts import QUESTIONS, STORY

collect_ignore_glob = [] if find_spec("lm_eval") else ["test_*.py"]

_PROMPT = "{{story}}\nQuestion: {{question}}\nAnswer:"
_TASKS = {
    "letters": {
        "output_type": "multiple_choice",
        "doc_to_text": _PROMPT,
        "doc_to_choice": ["A", "B", "C", "D"],
        "doc_to_target": "label",
        "target_delimiter": "",  # so that a choice is one token
    },
    "words": {
        "output_type": "multiple_choice",
        "doc_to_text": _PROMPT,
        "doc_to_choice": ["pier three", "at 7:40", "gulls", "no one knows that"],
        "doc_to_target": "label",
    },
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "story"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": _PROMPT,
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 8},
    },
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path_factory):
    """The harness asks the hub about the model, and lists the installed packages."""
    monkeypatch.setattr("lm_eval.models.huggingface.HfApi", mock.Mock(side_effect=OSError))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "hf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(logging.getLogger("kvcomp"), "level", logging.WARNING)


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    """A local task of each kind, over two stories with two questions each."""
    folder = tmp_path_factory.mktemp("tasks")
    rows = [
        {"story": story, "question": question, "label": label}
        for story in (STORY, STORY[20:])
        for label, question in enumerate(QUESTIONS)
    ]
    (data := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, own in _TASKS.items():
        config = {"task": name, "test_split": "test", "fewshot_split": "test", **source, **own}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture
def evaluate(task_folder):
    """The real harness, on the local tasks."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    def run(lm, tasks=tuple(_TASKS), **options):
        manager = TaskManager(include_path=str(task_folder), include_defaults=False)
        return simple_evaluate(
            model=lm, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options
        )

    return run
