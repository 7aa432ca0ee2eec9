"""A model that writes what a test tells it to."""

import torch

from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

OPENS_REASONING = TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"


def scripted(chain, template=TEMPLATE, **config):
    """A model and its tokenizer. Each text of `chain` is a token, which the next one follows."""
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens([x for x in chain if len(x) > 1 and x not in tokenizer.get_vocab()])
    ids = [tokenizer.encode(text)[0] for text in chain]
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "tie_word_embeddings": False}
    model = tiny_model(**sizes, **config)
    layer = model.model.layers[0]
    with torch.no_grad():
        for module in (model.lm_head, layer.self_attn.o_proj, layer.mlp.down_proj):
            module.weight.zero_()
        model.model.embed_tokens.weight[ids] = torch.eye(len(ids), model.config.hidden_size)
        model.lm_head.weight[ids[1:], range(len(ids) - 1)] = 1
    return model, tokenizer


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
