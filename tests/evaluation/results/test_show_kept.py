import base64
import html
import io
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import kvcomp
from kvcomp.model.parts import ModelParts
from kvcomp.prompt.images import patches_in
from presses import AdaKVPress, KnormPress
from tests.support.tiny import tiny_model, tiny_pipeline
from tests.support.vision import picture, vision_pipeline


def pieces(page):
    """Each piece's place, count and text."""
    found = re.findall(r'title="([\d-]+): ([\d.]+) of \d+"[^>]*>(.*?)</span>', page, re.DOTALL)
    return [(place, float(count), html.unescape(text)) for place, count, text in found]


def shown_pictures(page):
    found = re.findall(r'base64,([^"]+)"', page)
    return [np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


@pytest.mark.parametrize(("layer", "head"), [(None, None), (1, None), (None, 1), (2, 0)])
def test_a_token_is_shaded_by_the_heads_that_hold_it(pipe, layer, head):
    text = "the quick brown fox jumps"
    context = pipe.compress(text, press=AdaKVPress(KnormPress(0.5)), use_chat_template=False)
    cache = context.to_cache(pipe.model)
    heads = [
        positions
        for index in context.layers
        for number, positions in enumerate(kvcomp.kept_positions(cache, index)[0])
        if layer in (None, index) and head in (None, number)
    ]
    page = kvcomp.show_kept(pipe, context, layer=layer, head=head)
    counts = [sum(position in x for x in heads) for position in range(context.num_tokens)]
    assert [count for _, count, _ in pieces(page)] == counts
    assert "".join(text for _, _, text in pieces(page)).endswith(text)
    shades = re.findall(r'of \d+" style="background:rgba\(\d+,\d+,\d+,([\d.]+)', page)
    assert list(map(float, shades)) == pytest.approx([x / len(heads) for x in counts], abs=0.005)
    assert page._repr_html_() == page


def test_characters_of_many_tokens_and_embeddings_are_shown_whole(pipe):
    features = torch.randn(3, pipe.model.config.hidden_size)
    context = pipe.compress(["é中\n", features, "🙂<b>"], use_chat_template=False)
    texts = [text for _, _, text in pieces(kvcomp.show_kept(pipe, context))]
    assert texts[-8:] == ["é", "中", "\n", "[3 embedded tokens]", "🙂", "<", "b", ">"]


def test_presses_stand_side_by_side(pipe):
    contexts = {x: pipe.compress("a" * 20, press=KnormPress(budget=x)) for x in (2, 500)}
    _, few, every = kvcomp.show_kept(pipe, contexts, layer=0, head=0).split("<b>")
    assert sum(count for _, count, _ in pieces(few)) == 2
    assert {count for _, count, _ in pieces(every)} == {1}


class OnePatchPress(kvcomp.Press):
    """Of the image tokens, keeps the seventh."""

    def compress(self, layer):
        visual = layer.span("image")
        return layer.keep(~visual | (visual.cumsum(1) == 7))


@pytest.mark.parametrize(
    ("family", "size", "grid", "place"),
    [("gemma3", (16, 16), (4, 4), (1, 2)), ("qwen", (16, 8), (4, 2), (3, 0))],
)
def test_only_the_kept_patch_is_bright(family, size, grid, place):
    pipe, white = vision_pipeline(family), Image.new("RGB", size[::-1], "white")
    images = [white, picture(0)]
    context = pipe.compress([white, "and", images[1]], press=OnePatchPress())
    first, second = shown_pictures(kvcomp.show_kept(pipe, context, images=images, layer=1))
    expected = np.zeros(grid)
    expected[place] = 1
    assert ((first == 255).all(2) == np.kron(expected, np.ones((112, 112)))).all()
    assert second.max() < 40
    with pytest.raises(ValueError, match="Pass all the images"):
        kvcomp.show_kept(pipe, context, images=white)


def test_what_cannot_be_shown_is_refused(pipe):
    context = pipe.compress("some text")
    for arguments, options, message in [
        ((pipe, context), {"layer": 9}, "Layer 9 holds no keys"),
        ((pipe, context), {"head": 9}, "KV heads 0 to"),
        ((pipe, context), {"images": "cat.jpg"}, "PIL images"),
        ((pipe, context), {"images": picture(0)}, "0 image tokens"),
        ((pipe, "some text"), {}, "pipe.compress"),
        ((context, pipe), {}, "first argument"),
        ((tiny_pipeline(tiny_model(seed=1)), context), {}, "another model"),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            kvcomp.show_kept(*arguments, **options)
    llava = vision_pipeline("llava")  # which crops the picture
    with pytest.raises(kvcomp.UnsupportedError, match="Leave out `images`"):
        kvcomp.show_kept(llava, llava.compress([picture(0)]), images=[picture(0)])


@pytest.mark.real
def test_smolvlm_patches_lie_where_its_own_code_takes_their_pixels_from():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    pipe = transformers.pipeline("kv-press-text-generation", model=name, device="cpu")
    pipe.processor.image_processor.size = {"longest_edge": 1536}
    pixels = np.zeros((600, 900, 3), np.uint8)
    pixels[450:525, 225:300] = 255  # from 3/4 down, and from 1/4 across
    image = Image.fromarray(pixels)
    tiles = pipe.processor(text="<image>", images=[image], return_tensors="pt").pixel_values[0]
    patches = (
        torch.nn.functional.avg_pool2d(tiles, 16).flatten(2).mT.contiguous()
    )  # what the tower would emit
    light = pipe.model.model.connector.pixel_shuffle(patches, 4).mean(2).flatten()
    layouts = patches_in(ModelParts.of(pipe.model), pipe.processor, image)
    bright = {name: (light[tokens] > 0).nonzero().tolist() for name, tokens in layouts}
    assert bright == {"tiles": [[12, 6], [12, 7], [13, 6], [13, 7]], "overview": [[6, 2]]}
