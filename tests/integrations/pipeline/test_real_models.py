import pytest
import torch
import transformers
from PIL import Image

from presses import AdaKVPress, KeyDiffPress, SnapKVPress
from tests.support.runs import check_against_reference

pytestmark = pytest.mark.real

DIARY = (
    "We spent the week by the sea. The mornings were cold, so we walked along the cliffs and "
    "watched the boats come in. My dog is called Biscuit. In the evenings we cooked soup, played "
    "cards and went to bed early. On Friday it rained all day and we stayed in to read."
)


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_smollm_equals_the_reference(smollm, backend):
    ids = smollm.tokenizer(DIARY, return_tensors="pt").input_ids
    press = AdaKVPress(SnapKVPress(0.5, window_size=8))
    check_against_reference(smollm.model, press, ids, ids.shape[1] - 8, backend)


def test_a_three_turn_chat_recalls_a_fact_from_its_compressed_first_turn(smollm):
    chat = smollm.chat(DIARY, press=KeyDiffPress(0.5), max_new_tokens=12)
    assert chat.context.kept_fraction <= 0.5
    earlier = [chat.ask(" Say hello."), chat.ask("What is two plus two?")]
    assert "Biscuit" not in "".join(earlier)
    assert "Biscuit" in chat.ask("What is my dog called?", answer_prefix="Your dog is called")


def test_smollm_is_fed_what_its_own_template_gives(smollm):
    fed, embed = [], smollm.model.get_input_embeddings()
    with embed.register_forward_hook(lambda m, x, _: fed.extend(x[0][0].tolist())):
        smollm("\n" + DIARY, question=" Why?", max_new_tokens=1)
    message = [{"role": "user", "content": f"\n{DIARY} Why?"}]
    assert (
        fed
        == smollm.tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
    )


def test_smolvlm_names_each_subject_with_half_its_cache_removed(shared):
    pipe = transformers.pipeline(
        "kv-press-text-generation", model="HuggingFaceTB/SmolVLM-256M-Instruct",
        dtype=torch.float32, device="cpu",
    )  # fmt: skip
    pipe.processor.image_processor.do_image_splitting = False  # one tile of 64 tokens, not 13
    subjects = ["cat", "coffee", "rocket"]
    photos = [[Image.open(shared / "data" / "images" / f"{name}.jpg")] for name in subjects]
    contexts = pipe.compress(photos, press=SnapKVPress(0.5, window_size=4), batch_size=3)
    answers = pipe(
        contexts,
        question="What is the main subject of this photo?",
        max_new_tokens=16,
        batch_size=3,
    )
    for subject, context, result in zip(subjects, contexts, answers, strict=True):
        assert context.kept_fraction <= 0.5
        assert subject in result["answer"].lower()
