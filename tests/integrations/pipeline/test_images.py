import pytest
import torch
from transformers import DynamicCache

import kvcomp
from tests.support.reference import assert_equal_logits, reference_logits
from tests.support.runs import MASKED_BACKENDS, ask, compress, generate, go_on, headwise, kept_sets
from tests.support.tiny import random_ids
from tests.support.vision import IMAGE, picture, vision_pipeline

every_model = pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "gemma3"])
both_backends = pytest.mark.parametrize("backend", MASKED_BACKENDS)


def processed(pipe, text, images):
    inputs = dict(pipe.processor(text=[text], images=[images], return_tensors="pt"))
    del inputs["attention_mask"]
    return inputs.pop("input_ids"), inputs


def extended(inputs, count):
    pad = torch.nn.functional.pad
    return {k: pad(v, (0, count)) if "token_type" in k else v for k, v in inputs.items()}


def greedy(model, ids, inputs, evictions, count):
    for step in range(count):
        best = reference_logits(model, ids, evictions, **extended(inputs, step))[-1].argmax()
        ids = torch.cat([ids, best.view(1, 1)], 1)
    return ids[0, -count:].tolist()


@every_model
@both_backends
def test_a_question_on_a_compressed_image_equals_the_reference(name, backend):
    pipe, question = vision_pipeline(name, backend), random_ids(1, 8)
    model = pipe.model
    ids, inputs = processed(pipe, "Look: <image> and <image>.", [picture(0), picture(1)])
    caches = [compress(model, headwise(), ids, **inputs) for _ in range(2)]
    evictions = [(ids.shape[1], kept_sets(model, caches[0]))]
    other_ids, other = processed(pipe, "<image>", [picture(2)])
    compress(
        model, headwise(), other_ids, **other
    )  # moves the offset that M-RoPE keeps on the model

    whole, inputs = torch.cat([ids, question], 1), extended(inputs, 8)
    expected = reference_logits(model, whole, evictions, **inputs)[-8:]
    assert_equal_logits(go_on(model, caches[0], question)[0], expected)
    with kvcomp.attach(model):
        output = generate(model, caches[1], whole, 3)
    assert output[0, -3:].tolist() == greedy(model, whole, inputs, evictions, 3)


@every_model
def test_generate_compresses_a_prompt_with_an_image_and_goes_on(name):
    pipe = vision_pipeline(name)
    ids, inputs = processed(pipe, "Look: <image> What is it?", [picture(0)])
    cache = DynamicCache()
    with headwise()(pipe.model):
        first = generate(pipe.model, cache, ids, 2, **inputs)
        with pytest.raises(ValueError, match="would be ignored"):
            generate(
                pipe.model,
                cache,
                first,
                **extended(processed(pipe, "Look: <image> What is it?", [picture(1)])[1], 2),
            )
        second = generate(pipe.model, cache, first, 2)
    evictions = [(ids.shape[1], kept_sets(pipe.model, cache, before=ids.shape[1]))]
    assert second[0, -4:].tolist() == greedy(pipe.model, ids, inputs, evictions, 4)


@every_model
@both_backends
def test_the_pipeline_in_a_batch_equals_the_reference(name, backend, tmp_path):
    pipe = vision_pipeline(name, backend)
    wide = picture(1, (8, 24)) if name == "qwen2_5_vl" else picture(1)
    contexts = [[picture(0), "A caption."], ["Two: ", wide, picture(2)], ["None at all."]]
    answers = pipe(
        contexts,
        question="What?",
        press=headwise(),
        max_new_tokens=3,
        batch_size=3,
        eos_token_id=[],
    )
    for context, result in zip(contexts[:2], answers, strict=False):
        pipe.compress(context, press=headwise()).save(tmp_path / "context")
        loaded = kvcomp.CompressedContext.load(tmp_path / "context")
        evictions = [(loaded.num_tokens, kept_sets(pipe.model, loaded.to_cache(pipe.model)))]
        text = "".join(x if isinstance(x, str) else "[<image>]" for x in context)
        text = f"<|im_start|>user\n{text}What?<|im_end|>\n<|im_start|>assistant\n"
        ids, inputs = processed(pipe, text, [x for x in context if not isinstance(x, str)])
        expected = greedy(pipe.model, ids, inputs, evictions, 3)
        assert result["answer"] == pipe.tokenizer.decode(expected, skip_special_tokens=True)
        assert pipe(loaded, question="What?", max_new_tokens=3, eos_token_id=[]) == result


@every_model
def test_a_press_sees_which_tokens_are_visual_and_images_share_no_keys(name):
    class OnlyTheImage(kvcomp.Press):
        def compress(self, layer):
            return layer.keep(layer.span("image"))

    pipe = vision_pipeline(name)
    contexts = pipe.compress(
        [["<image>", picture(0)], ["<image>", picture(1)]], press=OnlyTheImage(), batch_size=2
    )
    first, second = (context.to_cache(pipe.model) for context in contexts)
    assert kvcomp.kept_positions(first, 1) == [[list(range(14, 30))] * 2]
    assert (first.layers[1].keys != second.layers[1].keys).any(-1).all()
    ids, inputs = processed(pipe, "a<image>b", [picture(0)])
    cache = compress(pipe.model, OnlyTheImage(), ids, **inputs)
    assert kvcomp.kept_positions(cache, 1)[0][0] == (ids[0] == IMAGE).nonzero().flatten().tolist()


def test_images_that_cannot_be_placed_are_refused(pipe):
    with pytest.raises(ValueError, match="LlamaForCausalLM takes none"):
        pipe([picture(0)])
    qwen = vision_pipeline("qwen2_5_vl")
    with pytest.raises(kvcomp.UnsupportedError, match="Put images in the context"):
        qwen("a", question=[picture(0)])
    with pytest.raises(ValueError, match="cut an image"):
        qwen([picture(0)], max_context_length=12)
    ids, inputs = processed(qwen, "a<image>b", [picture(0)])
    with pytest.raises(kvcomp.UnsupportedError, match="first call only"):
        ask(qwen.model, compress(qwen.model, headwise(), random_ids(1, 9)), ids, **inputs)
