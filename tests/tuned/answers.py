"""What a tuned or quantised model answers by itself, and what the masked reference gives for it."""

import torch

from tests.support.reference import reference_logits
from tests.support.tiny import tiny_tokenizer

TEXT, OTHER = (
    "The ferry leaves at 7:40 from pier 3.",
    "Gulls follow it to the island at night, too.",
)
ASK, REPLY = " Who?", "abc"
TOKENIZER = tiny_tokenizer()
PLAIN = {"question": ASK, "use_chat_template": False}


def ids_of(text):
    return torch.tensor([TOKENIZER.encode(text, add_special_tokens=False)])


def own_answer(model, text, count=4, **options):
    ids = ids_of(text)
    output = model.generate(input_ids=ids, max_new_tokens=count, do_sample=False, **options)
    return TOKENIZER.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def reply_likelihood(logits):
    """From the logits of a text that ends in `REPLY`."""
    scores = logits[-len(REPLY) - 1 : -1].log_softmax(-1)
    return float(scores.gather(1, ids_of(REPLY).T).sum())


@torch.no_grad()
def own_likelihood(model, text=TEXT):
    return reply_likelihood(model(input_ids=ids_of(text + ASK + REPLY), use_cache=False).logits[0])


def masked_likelihood(model, context, text=TEXT):
    kept = {
        layer: [head.nonzero()[:, 0].tolist() for head in context.kept_mask(layer)]
        for layer in context.layers
    }
    ids = ids_of(text + ASK + REPLY)
    return reply_likelihood(reference_logits(model, ids, [(context.num_tokens, kept)]))


def likelihood(pipe, context=TEXT):
    return pipe.log_likelihood(context, [REPLY], **PLAIN)[0]
