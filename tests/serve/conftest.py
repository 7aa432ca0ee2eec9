import pytest

from tests.support.agents import agent_tokenizer
from tests.support.serving import calling_model, serving
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def server():
    """A random model, with no press. Its answers end only at their limit."""
    model = tiny_model(attention="sdpa")
    model.generation_config.update(eos_token_id=10_000, do_sample=True, top_k=2)
    with serving(model, agent_tokenizer()) as running:
        yield running


@pytest.fixture(scope="module")
def caller():
    with serving(*calling_model()) as running:
        yield running
