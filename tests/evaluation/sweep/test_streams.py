"""Sweeps on texts that are longer than the model's limit."""

import pytest
import torch

from tests.evaluation.command import samples
from tests.streams.dense import DenseStream
from tests.support.tiny import tiny_model, tiny_tokenizer

TEXT = "The ferry leaves at 7:40 from pier 3, and the gulls follow it to the island."


@pytest.fixture
def model(command, tmp_path):
    model, command.model = tiny_model(max_position_embeddings=40), tmp_path / "short"
    model.save_pretrained(command.model)
    tiny_tokenizer().save_pretrained(command.model)
    return model


def test_streamed_perplexity_equals_the_dense_stream(command, model, tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    words = ["benchmark=perplexity", "benchmark.path=book.txt", "benchmark.streamed_chunk_size=8"]
    words += ["benchmark.context_tokens=1000", "budget=12"]
    rows = command(*words, "press=rerotated_streaming_llm,decoding_rerotated_streaming_llm")
    assert "baseline has no row" in command.stderr

    ids, dense, logits = torch.tensor(tiny_tokenizer().encode(TEXT)), DenseStream(model), []
    for chunk in ids.split(8):
        logits.append(dense.feed(chunk))
        dense.keep_window(12)
    expected = torch.cat(logits)[:-1].log_softmax(-1).gather(1, ids[1:, None]).sum().item()
    assert rows["log_likelihood"].tolist() == pytest.approx([expected] * 2, abs=1e-3)

    assert command.run(*words, "press=streaming_llm", out="unrotated") == 1
    assert "model's limit of 40" in command.stderr


def test_each_cell_is_held_to_its_own_positions(command, model):
    command.use(samples(contexts=1, questions=1))
    words = ["press=rerotated_streaming_llm,streaming_llm", "budget=12", "prefill_chunk_size=16"]
    assert command.run(*words) == 1
    assert "limit is 40" in command.stderr
    assert command.results()["press"].tolist() == ["rerotated_streaming_llm"]
    assert command.run(*words, "fidelity=true", out="fidelity") == 1
    assert "Set fidelity=false" in command.stderr
