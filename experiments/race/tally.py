"""Counting what a model reads and writes, to check that every side does the same work.

The counts come from shapes alone, so they never wait for the device, and they do not depend on
whether rows are padded, batched or packed into one. A replayed CUDA graph calls no hook, so
our sides' steps are counted from their answers wherever a GPU may run them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from experiments.race.side import Side


class Tally:
    """Hooks on the model, for the length of a `with` block."""

    def __init__(self, side: Side) -> None:
        self._side, self._model = side.name, side.model
        self.fed: list[tuple[int, int]] = []  # the rows and tokens of each forward call
        self.logits_rows = 0
        self.before_call: Callable[[int], None] = lambda tokens: None

    def __enter__(self) -> "Tally":
        # Not a pre-hook on the head: kvcomp would no longer treat it as a plain linear layer.
        self._hooks = [
            self._model.get_input_embeddings().register_forward_pre_hook(self._note_input),
            self._model.get_output_embeddings().register_forward_hook(self._note_logits),
        ]
        return self

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_input(self, module: Any, args: tuple[Tensor, ...]) -> None:
        rows, tokens = args[0].shape
        self.before_call(tokens)
        self.fed.append((rows, tokens))

    def _note_logits(self, module: Any, args: Any, logits: Tensor) -> None:
        self.logits_rows += logits.shape[:-1].numel()

    @property
    def tokens_read(self) -> int:
        return sum(rows * tokens for rows, tokens in self.fed)

    def clear(self) -> None:
        self.fed, self.logits_rows = [], 0

    def check_read(self, tokens: int) -> None:
        assert self.tokens_read == tokens, f"It read {self.tokens_read} tokens, not {tokens}."

    def check_written(self, answers: int, new_tokens: int) -> None:
        written, expected = self.logits_rows, answers * new_tokens
        if self._side == "kvpress":  # it makes logits that it does not use, so count its steps
            written = answers + sum(rows for rows, tokens in self.fed if tokens == 1)
        assert written == expected, f"It wrote {written} tokens, not {expected}."
