"""The tokens that kvpress 0.5.5 keeps, on the real model."""

import json

import numpy as np
import pytest
import torch

import kvcomp
import presses
from kvcomp.engine.engine import Engine
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.builder import Prompt

pytestmark = pytest.mark.real


def build(spec):
    arguments = {k: build(v) if isinstance(v, dict) else v for k, v in spec.items() if k != "class"}
    return getattr(presses, spec["class"])(**arguments)


def test_every_case_agrees(shared, smollm):
    cases = json.loads((shared / "reference" / "kept.json").read_text())
    masks = np.load(shared / "reference" / "kept.npz")
    prompt = Prompt(Tokens.of(masks["input_ids"].flatten().tolist(), Span.TEXT))
    engine, template = Engine(ModelParts.of(smollm.model)), ChatTemplate(smollm.tokenizer)
    contexts = engine.compress(prompt, list(map(build, cases.values())), template=template)

    overlaps = {}
    for name, context in zip(cases, contexts, strict=True):
        cache = kvcomp.CompressedContext(context).to_cache(smollm.model)
        theirs = torch.tensor(np.unpackbits(masks[name], axis=-1)).bool()
        ours = torch.zeros_like(theirs)
        for layer, heads in enumerate(ours):
            for head, kept in zip(heads, kvcomp.kept_positions(cache, layer)[0], strict=True):
                head[kept] = True
        overlaps[name] = round(float((ours & theirs).sum() / (ours | theirs).sum()), 4)
    assert len(overlaps) == 23
    assert min(overlaps.values()) >= 0.98, overlaps
