"""A saved context that was edited, under a right checksum, reads as before or is refused."""

import copy
import random
from pathlib import Path

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.tensor_files import read_any_version
from tests.release import stored
from tests.support.coding import Encoding
from tests.support.runs import ask, headwise
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

FORMAT, TEXT = "kvcomp context", "The quick brown fox jumps over the lazy dog, twice."
OLDEST = Path(stored.__file__).parent / "0.1.0" / "contexts" / "narrow_4_bits.safetensors"
KINDS = {
    "plain": ("llama", {"press": headwise()}),
    "bits": ("llama", {"press": headwise(), "bits": 4, "system_prompt": "Be brief."}),
    "mixed": ("llama", {"press": Encoding("mixed")}),
    "narrow": ("llama", {"press": Encoding("narrow")}),
    "own codec": ("llama", {"press": Encoding("own")}),
    "kivi": ("llama", {"press": p.KIVIPress(2, 8, 10)}),
    "notes": ("llama", {"press": p.H2OPress(0.5)}),
    "windows": ("gemma3_text", {"press": headwise()}),
    "recurrent": ("qwen3_5_text", {"press": headwise()}),
    "latent": ("deepseek_v3", {"press": p.KnormPress(0.5)}),
}


class Saved:
    def __init__(self, folder, kind):
        self.path = folder / "context"
        if kind == "version 1":
            self.model, source = stored.counting_model(), OLDEST
        else:
            family, options = KINDS[kind]
            self.model, source = tiny_model(family, attention="sdpa"), self.path
            tiny_pipeline(self.model).compress(TEXT, **options).save(source)
        self.version, self.tensors, self.header = read_any_version(source, FORMAT, [1, 2, 3])

    def logits(self, change=lambda tensors, header: None):
        tensors, header = dict(self.tensors), copy.deepcopy(self.header)
        change(tensors, header)
        kvcomp.write_tensors(self.path, FORMAT, self.version, tensors, header)
        cache = kvcomp.CompressedContext.load(self.path).to_cache(self.model)
        return ask(self.model, cache, random_ids(1, 2))


def with_first(tensor, number):
    return tensor.flatten().index_fill(0, torch.tensor(0), number).view_as(tensor)


def edits_of(name, x):
    """Those that lose no number, or that leave a tensor which cannot be right."""
    found = {"wider": x.double() if x.is_floating_point() else x.long(), "axis": x[None]}
    if not x.is_floating_point():
        found["float"] = x.float()
    elif x.element_size() == 2:
        found["float32"] = x.float()
    if ".notes." not in name and x.is_floating_point() and x.numel():
        found["nan"] = with_first(x, torch.nan)
    # Only a user's codec knows how long its tables must be.
    if x.numel() and not name.endswith(".steps"):
        found |= {"shorter": x[1:], "narrower": x[..., 1:], "longer": torch.cat([x, x[:1]])}
    if name.endswith("positions") and len(x) > 3:
        found |= {"reversed": x.flip(0), "late": x + 1000, "negative": with_first(x, -1)}
    if name.endswith("lengths"):
        found |= {"one head": x.sum(0, keepdim=True).int(), "more": x + 1}
        found["empty head"] = torch.cat([x, x[:1] * 0])
    if name in ("ids", "spans"):
        found["unknown"] = with_first(x, 10**6 if name == "ids" else 99)
    if not name.endswith(("bias", ".balance")) and ".notes." not in name:  # these are optional
        found["missing"] = None
    return found


def mutations(saved):
    def replacing(name, new):
        return lambda tensors, _: tensors.pop(name) if new is None else tensors.update({name: new})

    for name, tensor in saved.tensors.items():
        for way, new in edits_of(name, tensor).items():
            yield f"{name}: {way}", replacing(name, None if new is None else new.clone())
    for key in ("shift", "move", "pending", "truncated", "bits", "use_chat_template"):
        for value in (0.5, [], -(10**6)) if key != "truncated" else (0.5, []):
            yield f"{key}: {value}", lambda _, header, x={key: value}: header.update(x)


@pytest.mark.filterwarnings("ignore:This context")
@pytest.mark.parametrize("kind", [*KINDS, "version 1"])
@pytest.mark.slow
def test_seeded_mutations_read_as_before_or_are_refused(tmp_path, kind):
    saved = Saved(tmp_path, kind)
    expected, refused = saved.logits(), 0
    for name, change in random.Random(0).sample(list(mutations(saved)), 50):
        try:
            logits = saved.logits(change)
        except ValueError as error:
            assert "cannot be used" in str(error) or "does not fit the model" in str(error), name
            refused += 1
        else:
            assert (logits - expected).abs().max() < 1e-4, name
    assert refused > 35


def without(prefix):
    def change(tensors, header):
        for name in [x for x in tensors if x.startswith(prefix)]:
            del tensors[name]
        if prefix.startswith("kept."):
            del header["segments"][prefix.split(".")[1]]

    return change


def each(*names, edit):
    return lambda tensors, _: tensors.update({x: edit(tensors[x]).clone() for x in names})


def with_9_tokens(tensors, header):
    each("ids", "spans", edit=lambda x: x[:9])(tensors, header)
    del header["roles"]


@pytest.mark.parametrize(
    "kind, change, message",
    [
        ("plain", without("kept.1."), r"it has the layers \[0, 2\]"),
        ("plain", lambda _, header: header["segments"].pop("1"), r"does not describe `kept\.1"),
        ("plain", each("ids", "spans", edit=lambda x: x[:9]), r"`roles` does not give a role"),
        ("plain", with_9_tokens, r"layer 0, positions .* 9 tokens"),
        ("plain", each("kept.1.0.keys", "kept.1.0.values", edit=torch.Tensor.half), "in layer 1"),
        ("plain", each("kept.2.0.values", edit=lambda x: x[:, :8]), r"\(2, 16, 8\), and not"),
        ("mixed", lambda _, header: header["segments"]["1"].reverse(), "in layer 1"),
        ("mixed", lambda _, header: header["segments"]["1"].pop(), r"does not describe `kept\.1"),
        ("bits", lambda _, header: header.pop("question_frame"), "no `question_frame`"),
        ("recurrent", without("state.0."), r"`state\.0\.conv\.0` is missing"),
    ],
)
def test_the_refusal_names_the_fault(tmp_path, kind, change, message):
    with pytest.raises(ValueError, match=message):
        Saved(tmp_path, kind).logits(change)


def test_the_pipeline_and_a_conversation_check_the_fit_too(tmp_path):
    saved = Saved(tmp_path, "plain")
    without("kept.1.")(saved.tensors, saved.header)
    kvcomp.write_tensors(saved.path, FORMAT, saved.version, saved.tensors, saved.header)
    pipe, context = tiny_pipeline(saved.model), kvcomp.CompressedContext.load(saved.path)
    with pytest.raises(ValueError, match="does not fit the model"):
        pipe(context, question="Who?", max_new_tokens=1)
    with pytest.raises(ValueError, match="does not fit the model"):
        pipe.chat(context).ask("Who?", max_new_tokens=1)


def test_a_context_that_was_compressed_under_autocast_opens(pipe, tmp_path):
    with torch.autocast("cpu", torch.bfloat16):
        context = pipe.compress(TEXT, press=headwise())
        context.save(tmp_path / "context")
        both = context, kvcomp.CompressedContext.load(tmp_path / "context")
        first, second = (pipe.log_likelihood(x, ["a fox"], question="Who?") for x in both)
    assert first == second
