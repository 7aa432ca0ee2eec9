"""Tiny vision-language models, each with a processor."""

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.tiny import SPECIAL, TEMPLATE, tiny_config, tiny_pipeline, tiny_tokenizer

IMAGE = SPECIAL.index("<image>")
PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '[<image>]' }}{% endfor %}"
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_PATCHES = {"image_size": 16, "patch_size": 4, **_TOWER}


def picture(seed, size=(16, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size, 3), np.uint8))


def _config(name):
    if name == "llava":
        return transformers.LlavaConfig(
            text_config=tiny_config(), vision_config=transformers.CLIPVisionConfig(**_PATCHES),
            image_token_index=IMAGE, vision_feature_layer=-1, initializer_range=0.2,
        )  # fmt: skip
    if name == "gemma3":
        return transformers.Gemma3Config(
            text_config=tiny_config("gemma3_text", sliding_window=20), vision_config=_PATCHES,
            mm_tokens_per_image=16, image_token_index=IMAGE, initializer_range=0.2,
        )  # fmt: skip
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = tiny_config("qwen2_5_vl_text", rope_parameters=rope).to_dict()
    tower = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2, "window_size": 8}
    tower |= {
        "hidden_size": 16,
        "intermediate_size": 16,
        "fullatt_block_indexes": [0],
        "initializer_range": 0.2,
    }
    return transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=tower, image_token_id=IMAGE
    )


class GridProcessor:
    """Gives what Qwen2.5-VL's and Gemma3's processors give; theirs need torchvision."""

    image_token = "<image>"
    chat_template = TEMPLATE.replace("{{ m.content }}", PARTS)

    def __init__(self, name):
        self.name, self.tokenizer = name, tiny_tokenizer(self.chat_template)
        self.apply_chat_template = self.tokenizer.apply_chat_template

    def __call__(self, text, images, **options):
        pixels = [
            torch.tensor(np.array(x)).permute(2, 0, 1) / 128 - 1 for row in images for x in row
        ]
        sizes = iter(x[0].numel() // 16 for x in pixels)
        texts = [row.split("<image>") for row in text]
        texts = [row[0] + "".join("<image>" * next(sizes) + x for x in row[1:]) for row in texts]
        inputs = dict(self.tokenizer(texts, **options))
        visual = (inputs["input_ids"] == IMAGE).long()
        if self.name == "gemma3":
            inputs |= {"pixel_values": torch.stack(pixels), "token_type_ids": visual}
        else:
            inputs["pixel_values"] = torch.cat([x.reshape(-1, 12).repeat(1, 2) for x in pixels])
            inputs["image_grid_thw"] = torch.tensor(
                [[1, x.shape[1] // 2, x.shape[2] // 2] for x in pixels]
            )
            inputs["mm_token_type_ids"] = visual
        return transformers.BatchFeature(inputs)


def vision_pipeline(name, attention="eager"):
    torch.manual_seed(0)
    build = transformers.AutoModelForImageTextToText.from_config
    model = build(_config(name), attn_implementation=attention).eval()
    processor = GridProcessor(name)
    if name == "gemma3":
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    if name == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        processor = transformers.LlavaProcessor(
            pixels, tiny_tokenizer(), patch_size=4, vision_feature_select_strategy="default",
            num_additional_image_tokens=1, chat_template=GridProcessor.chat_template,
        )  # fmt: skip
    return tiny_pipeline(model, processor=processor)
