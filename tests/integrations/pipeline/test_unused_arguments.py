import pytest
from transformers import QuantizedCache

from tests.support.tiny import tiny_pipeline, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:kvcomp")

TEXT = "The gate is red."


@pytest.fixture
def pipe():
    return tiny_pipeline(max_new_tokens=3)


@pytest.mark.parametrize(
    "name, value",
    [
        ("temperature", 0.7),
        ("top_p", 0.9),
        ("length_penalty", 2.0),
        ("enable_thinking", True),
        ("output_attentions", True),
    ],
)
def test_an_argument_without_effect_warns(pipe, name, value):
    with pytest.warns(UserWarning, match=f"`{name}` has no effect"):
        result = pipe(TEXT, **{name: value})
    assert result == pipe(TEXT)


def test_switches_that_ask_for_what_happens_anyway_are_accepted(pipe):
    harmless = {"output_attentions": False, "use_cache": True, "return_full_text": False}
    assert tiny_pipeline(max_new_tokens=3, **harmless)(TEXT) == pipe(TEXT, temperature=0)
    assert pipe(pipe.compress(TEXT, **harmless), **harmless) == pipe(TEXT)
    for name, value in (("use_cache", False), ("output_scores", True)):
        with pytest.raises(TypeError, match=name):
            pipe(TEXT, **{name: value})


def test_token_healing_is_refused_for_its_own_reason(pipe):
    with pytest.raises(ValueError, match="token_healing rewrites"):
        pipe(TEXT, token_healing=True)


def test_an_items_own_argument_warns(pipe):
    pipe([{"context": TEXT, "answer": "red", "max_new_tokens": 3}])
    with pytest.warns(UserWarning, match="own `max_new_tokens`"):
        pipe([{"context": TEXT, "max_new_tokens": 9}])


def test_bits_at_odds_with_the_cache_are_refused(pipe):
    with pytest.raises(ValueError, match="bits=8 would not be used"):
        pipe(TEXT, bits=8, cache=QuantizedCache("hqq", pipe.model.config, nbits=4))


def test_a_tokenizer_that_is_assigned_later_is_used(pipe):
    before = pipe.compress(TEXT).num_tokens
    pipe.tokenizer = tiny_tokenizer()
    pipe.tokenizer.add_tokens(["gate"])
    pipe.model.resize_token_embeddings(len(pipe.tokenizer), mean_resizing=False)
    assert pipe.compress(TEXT).num_tokens == before - 3


def test_a_processor_of_ones_own_follows_one_sequence_whatever_the_batch_size(pipe):
    firsts = []

    def note(ids, scores):
        firsts.append(pipe.tokenizer.decode(ids[0]).partition("user\n")[2][0])
        return scores

    options = {"logits_processor": [note], "max_new_tokens": 2, "eos_token_id": []}
    with pytest.warns(UserWarning, match="`batch_size` has no effect"):
        pipe(["a", "b"], batch_size=2, **options)
    assert firsts == list("aabb")
