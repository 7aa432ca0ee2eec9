"""Attention of the user's own runs as they wrote it, or is refused."""

import functools
import inspect
import types

import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaAttention

from kvcomp import UnsupportedError
from presses import KnormPress
from tests.support.engine import shapes_fed
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

TEXTS, REPLY = ["The gate is red.", "Gulls follow the ferry."], " It rains."
SDPA, STOCK_FORWARD = sdpa_attention.sdpa_attention_forward, LlamaAttention.forward


def mine(function):
    """It takes the other function's name and module, as careful wrappers do."""

    @functools.wraps(function)
    def sparse(*arguments, **options):
        return function(*arguments, **options)

    return sparse


def set_name(model, patch, function):
    patch.setitem(AttentionInterface._global_mapping, "own", function)
    patch.setitem(AttentionMaskInterface._global_mapping, "own", masking_utils.sdpa_mask)
    model.set_attn_implementation("own")


def wrap(owner, name):
    return lambda model, patch: patch.setattr(owner, name, mine(getattr(owner, name)))


def wrap_entry(table, name, function):
    return lambda model, patch: patch.setitem(table, name, mine(function))


REPLACEMENTS = {
    "registered": ("sdpa", lambda model, patch: set_name(model, patch, mine(SDPA))),
    "sdpa entry": ("sdpa", wrap_entry(AttentionInterface._global_mapping, "sdpa", SDPA)),
    "local entry": ("sdpa", wrap_entry(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", SDPA)),
    "eager entry": ("eager", wrap_entry(AttentionInterface._global_mapping, "eager", SDPA)),
    "eager function": ("eager", wrap(modeling_llama, "eager_attention_forward")),
    "helper": ("eager", wrap(modeling_llama, "repeat_kv")),
    "torch's kernel": ("sdpa", wrap(F, "scaled_dot_product_attention")),
    "mask entry": (
        "sdpa",
        wrap_entry(AttentionMaskInterface._global_mapping, "sdpa", masking_utils.sdpa_mask),
    ),
    "mask maker": ("sdpa", wrap(modeling_llama, "create_causal_mask")),
    "mask rule": ("sdpa", wrap(masking_utils, "causal_mask_function")),
}


def assert_refused(pipe, cause):
    with pytest.raises(UnsupportedError, match=cause):
        pipe(TEXTS[0], max_new_tokens=1)
    with pytest.raises(UnsupportedError, match=cause), KnormPress(0.5)(pipe.model):
        pipe.model(random_ids(1, 12))


def assert_equals_own_forward(model):
    pipe, expected = tiny_pipeline(model), []
    for text in TEXTS:
        ids = torch.tensor([pipe.tokenizer.encode(text + REPLY)])
        scores = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        expected.append([pytest.approx(scores[-len(REPLY) :].sum().item(), abs=1e-3)])
    assert pipe.log_likelihood(TEXTS, [REPLY], use_chat_template=False) == expected


@pytest.mark.parametrize("kind", REPLACEMENTS)
def test_a_function_that_our_kernels_would_replace_is_refused(kind, monkeypatch):
    name, replace = REPLACEMENTS[kind]
    pipe = tiny_pipeline(tiny_model(attention=name))
    replace(pipe.model, monkeypatch)
    assert_refused(pipe, "is sparse from .*test_own_attention.py")


def test_a_function_that_the_model_does_not_run_is_no_obstacle(monkeypatch):
    REPLACEMENTS["eager function"][1](None, monkeypatch)
    assert_equals_own_forward(tiny_model(attention="sdpa"))


def test_stock_attention_may_have_another_name(monkeypatch):
    set_name(model := tiny_model(), monkeypatch, SDPA)
    assert_equals_own_forward(model)


def test_a_copy_of_the_eager_function_is_stock_until_it_is_edited(monkeypatch, tmp_path):
    imports = "import torch\nfrom torch import nn\n"
    source = imports + inspect.getsource(modeling_llama.eager_attention_forward)

    def use(text):
        own = dict(vars(modeling_llama))
        exec(compile(text, str(tmp_path / "modeling_mine.py"), "exec"), own)
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", own[name])

    name, model = "eager_attention_forward", tiny_model()
    use(source)
    assert_equals_own_forward(model)
    pipe = tiny_pipeline(model)
    use(source.replace("* scaling", "* scaling * 2"))
    assert_refused(pipe, "modeling_mine.py")


def halved(self, *arguments, **options):
    output, weights = STOCK_FORWARD(self, *arguments, **options)
    return output / 2, weights


def with_running_mean(self, hidden_states, **options):
    output, weights = STOCK_FORWARD(self, hidden_states, **options)
    return output + hidden_states.cumsum(1), weights


def attends_by_itself(self, hidden_states, attention_mask, **options):
    states = hidden_states[:, None]
    return F.scaled_dot_product_attention(states, states, states, attention_mask)[:, 0], None


def by_itself_when_long(self, hidden_states, **options):
    forward = attends_by_itself if hidden_states.shape[1] > 10 else STOCK_FORWARD
    return forward(self, hidden_states, **options)


def as_subclass(module, forward):
    module.__class__ = type("Mine", (type(module),), {"forward": forward})


def as_patch(module, forward):
    module.forward = types.MethodType(forward, module)


@pytest.mark.parametrize("install", [as_subclass, as_patch])
def test_a_forward_that_works_around_the_attention_is_honoured(install):
    model = tiny_model(attention="sdpa")
    install(model.model.layers[1].self_attn, halved)
    assert_equals_own_forward(model)


@pytest.mark.parametrize("install", [as_subclass, as_patch])
@pytest.mark.parametrize("forward", [with_running_mean, attends_by_itself, by_itself_when_long])
def test_a_forward_that_mixes_tokens_is_refused(install, forward):
    pipe = tiny_pipeline()
    install(pipe.model.model.layers[1].self_attn, forward)
    assert_refused(pipe, "attends by itself")


def test_one_layer_of_another_class_is_not_taken_for_a_recurrent_one():
    pipe = tiny_pipeline(tiny_model("qwen2"))
    pipe.model.model.layers[1].self_attn = torch.nn.Identity()
    assert_refused(pipe, "Layer 1 of Qwen2ForCausalLM")


def test_a_stock_model_is_not_run_to_be_checked():
    shapes = shapes_fed(model := tiny_model())
    tiny_pipeline(model)
    assert not shapes


def not_causal(self, hidden_states, **options):
    return STOCK_FORWARD(self, hidden_states, **options, is_causal=False)


def test_a_forward_that_attends_both_ways_is_refused():
    pipe = tiny_pipeline()
    as_patch(pipe.model.model.layers[1].self_attn, not_causal)
    assert_refused(pipe, "is_causal=False")
