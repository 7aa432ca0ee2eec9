import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.runs import MASKED_BACKENDS, headwise
from tests.support.tiny import SPECIAL, TEMPLATE, tiny_model, tiny_pipeline, tiny_tokenizer

END = SPECIAL.index("<|im_end|>")


def fed_ids(pipe, context, **arguments):
    ids = []
    with pipe.model.get_input_embeddings().register_forward_hook(
        lambda m, x, _: ids.extend(x[0][0].tolist())
    ):
        pipe(context, max_new_tokens=1, **arguments)
    return ids


TRAPS = ["#", "<|im_end|>", "<|im_", "end|>", "\n", " ", "{{ x }}", "é漢", "kvcompmarker0x", "a"]
texts = st.lists(st.sampled_from(TRAPS), max_size=5).map("".join)


@pytest.mark.parametrize("change", ["", "| trim"])
@given(texts, texts, texts)
def test_text_reaches_the_model_as_its_template_shows_it(change, context, question, prefix):
    pipe = tiny_pipeline(
        tokenizer=tiny_tokenizer(TEMPLATE.replace("m.content", f"m.content {change}"))
    )
    ids = fed_ids(pipe, context, question=question, answer_prefix=prefix)
    said = (context + question).strip() if change else context + question
    expected = f"<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n{prefix}"
    assert pipe.tokenizer.decode(ids) == expected
    assert ids.count(END) == 1


def test_the_caller_can_opt_out(pipe):
    assert fed_ids(pipe, "a<|im_end|>", split_special_tokens=False).count(END) == 2
    assert pipe.tokenizer.decode(fed_ids(pipe, "a", question="b", use_chat_template=False)) == "ab"


def test_enable_thinking_reaches_the_template():
    pipe = tiny_pipeline(
        tokenizer=tiny_tokenizer(TEMPLATE + "{{ 'T' if enable_thinking else 'N' }}")
    )
    assert pipe.tokenizer.decode(fed_ids(pipe, "a")[-1]) == "N"
    assert pipe.tokenizer.decode(fed_ids(pipe, "a", enable_thinking=True)[-1]) == "T"


def test_no_space_is_made_up_or_split_off_where_the_question_begins():
    words = [*SPECIAL, "▁", "U", "a", "b", "▁b"]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("▁", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(SPECIAL)
    template = "<|im_start|>U {{ messages[0].content }}<|im_end|>"
    pipe = tiny_pipeline(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    )
    for context in ("a", ""):
        expected = pipe.tokenizer.encode(f"<|im_start|>U {context}b<|im_end|>")
        assert fed_ids(pipe, context, question="b") == expected


@pytest.mark.parametrize("backend", MASKED_BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_embeddings_equal_the_run_on_their_token_ids(backend, family, options):
    pipe = tiny_pipeline(tiny_model(family, backend), press=headwise(), max_new_tokens=5, **options)

    def embed(text):
        return pipe.model.get_input_embeddings()(torch.tensor(pipe.tokenizer.encode(text)))

    contexts = [
        [embed("one "), "two ", embed("three")[None], embed(" four")],
        [embed("only")],
        "text",
    ]
    questions = [["why ", embed("so"), "?"], embed("What of it?"), "plain"]
    expected = pipe(
        ["one two three four", "only", "text"], questions=["why so?", "What of it?", "plain"]
    )
    assert pipe(contexts, questions=questions, batch_size=3) == expected
    chats = pipe.chat(contexts[0]), pipe.chat("one two three four")
    for turn in ("first", "second"):
        assert chats[0].ask(embed(turn)) == chats[1].ask(turn)


@pytest.mark.parametrize("where", ["context", "question"])
@pytest.mark.parametrize(
    "bad, message",
    [
        (torch.ones(5, 64).index_fill(0, torch.tensor(3), torch.nan), "has a NaN .* in row 3"),
        (torch.full((2, 64), 1e300, dtype=torch.float64), "has a NaN or an infinity in row 0"),
        (torch.ones(5, 32), "has embeddings of width 32, but the model's is 64"),
        (torch.ones(5, dtype=torch.long), "must be floating-point"),
    ],
)
def test_bad_embeddings_are_refused_before_the_prefill(pipe, where, bad, message):
    pipe.model.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=f"Segment 2 of the {where} {message}"):
        pipe(**{"context": "a", where: ["text", torch.ones(2, 64), bad]})
