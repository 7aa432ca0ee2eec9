"""What the stock tiny Llama computes inside, with no help from kvcomp."""

from types import SimpleNamespace

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.reference import eager_twin


@torch.no_grad()
def insides(model, ids):
    """For each layer: `x [T, width]`, `raw_q` and `q [4, T, D]`, `raw_k`, `k` and `v [2, T, D]`,
    `attention [4, T, T]`, and `outputs [4, T]`, the norm of each value after each head's W_O.
    """
    model, layers = eager_twin(model), []
    result = model(ids.view(1, -1), output_hidden_states=True, output_attentions=True)
    for block, states, attention in zip(
        model.model.layers, result.hidden_states, result.attentions, strict=False
    ):
        x, own = block.input_layernorm(states), block.self_attn
        q, k, v = (
            f(x).unflatten(2, (-1, 16)).transpose(1, 2)
            for f in (own.q_proj, own.k_proj, own.v_proj)
        )
        tables = model.model.rotary_emb(x, torch.arange(x.shape[1])[None])
        turned_q, turned_k = apply_rotary_pos_emb(q, k, *tables)
        blocks = own.o_proj.weight.split(16, dim=1)
        outputs = torch.stack([(v[0, h // 2] @ w.T).norm(dim=1) for h, w in enumerate(blocks)])
        layers.append(
            SimpleNamespace(
                x=x[0], raw_q=q[0], raw_k=k[0], q=turned_q[0], k=turned_k[0], v=v[0],
                attention=attention[0], outputs=outputs,
            )
        )  # fmt: skip
    return layers


def rotation(model, positions):
    """The matrix that applies RoPE to a column, averaged over the positions."""
    cos, sin = (x[0].mean(0) for x in model.model.rotary_emb(torch.zeros(1), positions[None]))
    half, zero = torch.eye(8), torch.zeros(8, 8)
    turn = torch.cat([torch.cat([zero, -half], 1), torch.cat([half, zero], 1)])
    return cos.diag() + sin.diag() @ turn


def best(scores, count):
    return sorted(scores.topk(count).indices.tolist())
