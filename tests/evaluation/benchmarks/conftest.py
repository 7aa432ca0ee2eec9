import json

import pytest

from tests.support.tiny import tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    """One token per byte, so that a length can be checked without a tokenizer."""
    return tiny_tokenizer()


@pytest.fixture
def jsonl(tmp_path):
    def write(name, rows):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return write


@pytest.fixture
def positions(tokenizer):
    """What a sample needs in a model, counted on the whole rendered conversation."""

    def count(sample):
        turns = [text for turn in sample.history for text in turn] + [sample.question]
        text = sample.context + "".join(turns)
        if sample.use_chat_template:
            turns[0] = sample.context + turns[0]
            roles = ["user", "assistant"] * len(turns)
            messages = [{"role": roles[i], "content": turn} for i, turn in enumerate(turns)]
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        return len(tokenizer.encode(text + sample.answer_prefix)) + sample.max_new_tokens

    return count
