import gc
import logging
from collections import defaultdict
from pathlib import Path

import hypothesis
import pytest
import torch
import transformers

from kvcomp.attention.cpu.launch import launcher
from tests.support.tiny import tiny_model, tiny_pipeline, tiny_tokenizer

SHARED = Path(__file__).resolve().parents[2] / "shared"
RUN_ELSEWHERE = ("gpu", "manual", "real", "skip", "slow", "triton")  # markers

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models gain nothing from more, and tests run side by side


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """`make test` tries each value of each parameter, and `make slow` the other combinations."""
    by_function = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not any(map(item.get_closest_marker, RUN_ELSEWHERE)):
            by_function[item.parent, item.originalname].append(item)
    for cases in by_function.values():
        left = {case: set(_values_of(case)) for case in cases}
        untried = set().union(*left.values())
        while untried:
            untried -= left.pop(max(left, key=lambda case: len(left[case] & untried)))
        for case in left:
            case.add_marker("slow")


def _values_of(case):
    """One for each `parametrize` and each fixture with `params`. A row of a table is one value."""
    values = {name: id(value) for name, value in case.callspec.params.items()}
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        yield tuple((name, values.pop(name)) for name in names)
    yield from values.items()


def pytest_collection_finish():
    """Collecting garbage, as the engine does when memory runs out, need not walk all of torch."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def _own_garbage():
    """What a file's tests leave open is reported with them, and not in some later test."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True, scope="session")
def _cpu_kernel():
    """The message that a kernel is being compiled must reach no test that counts warnings."""
    log = logging.getLogger("kvcomp.attention.cpu.launch")
    log.addFilter(lambda record: not record.getMessage().startswith("Compiling"))
    assert launcher("kernel") is not None


@pytest.fixture(autouse=True)
def _log_level():
    """A command that an earlier test ran in this process has set the levels for itself."""
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("kvcomp").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _logged_fallbacks(request):
    """A fallback of the engine fails the test, unless the test asks for `fallbacks`."""
    messages, log = [], logging.getLogger("kvcomp.engine.scheduler")

    def note(record):
        messages.append(record.getMessage())
        return True

    log.addFilter(note)
    yield messages
    log.removeFilter(note)
    assert not messages or "fallbacks" in request.fixturenames, messages


@pytest.fixture
def fallbacks(_logged_fallbacks):
    return _logged_fallbacks


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture
def model():
    return tiny_model(attention="sdpa")


@pytest.fixture
def pipe(model):
    return tiny_pipeline(model)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model and its tokenizer on disk, to load by name."""
    folder = tmp_path_factory.mktemp("tiny-model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return transformers.pipeline(
        "kv-press-text-generation", model=name, dtype=torch.float32, device="cpu"
    )
