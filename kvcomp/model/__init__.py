"""All knowledge of transformers: its models, caches, masks and generation, in every version.

Start with `parts`, which finds a model's layers. Other packages ask it, and name no architecture.

- What a model is: `parts`, `config`, `rope`, `projections`, `adapters` and `identity`.
- How it is called: `calls`, `caches`, `attention_interface`, `generation` and `limits`.
- What it reads: `chat` and `tokens`.
"""
