"""StreamingLLM as its authors run it, written out for a Llama. It shares no code with kvcomp.

Keys are stored before RoPE, and every call rotates them afresh to consecutive positions.
"""

import torch
from transformers.models.llama.modeling_llama import rotate_half


class DenseStream:
    def __init__(self, model):
        self.model, self.seen = model, 0
        heads = range(model.config.num_key_value_heads)
        # [layer][kv_head]: the key and the value at each position that is kept
        self.entries = [[{} for _ in heads] for _ in model.model.layers]

    @torch.no_grad()
    def feed(self, ids):
        """The logits `[tokens, vocabulary]`. The new tokens follow the longest head."""
        decoder, count = self.model.model, len(ids)
        end = max(len(head) for layer in self.entries for head in layer) + count
        hidden = decoder.embed_tokens(torch.as_tensor(ids))
        for block, heads in zip(decoder.layers, self.entries, strict=True):
            attention, normed = block.self_attn, block.input_layernorm(hidden)
            queries, keys, values = (
                project(normed).view(count, len(heads), -1, attention.head_dim)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            outputs = []
            for h, head in enumerate(heads):
                head.update({self.seen + i: (keys[i, h, 0], values[i, h, 0]) for i in range(count)})
                own_keys, own_values = map(torch.stack, zip(*head.values(), strict=True))
                asking = self._rotated(queries[:, h].transpose(0, 1), end)
                logits = asking @ self._rotated(own_keys, end).T * attention.scaling
                later = torch.ones(count, len(head)).triu(len(head) - count + 1).bool()
                outputs.append(logits.masked_fill(later, -torch.inf).softmax(-1) @ own_values)
            hidden = hidden + attention.o_proj(torch.cat(outputs).transpose(0, 1).flatten(1))
            hidden = hidden + block.mlp(block.post_attention_layernorm(hidden))
        self.seen += count
        return self.model.lm_head(decoder.norm(hidden))

    def _rotated(self, vectors, end):
        ids = torch.arange(end - vectors.shape[-2], end)
        cos, sin = self.model.model.rotary_emb(vectors, ids[None])
        return vectors * cos[0] + rotate_half(vectors) * sin[0]

    def keep(self, kept):
        """`kept[layer][kv_head]` lists positions."""
        for index, heads in enumerate(self.entries):
            heads[:] = [
                {p: head[p] for p in own} for head, own in zip(heads, kept[index], strict=True)
            ]

    def keep_window(self, size, sinks=4):
        positions = list(self.entries[0][0])
        if len(positions) > size:
            kept = positions[:sinks] + positions[sinks - size :]
            self.keep([[kept] * len(heads) for heads in self.entries])
