"""One row of an attention call, from which a `LayerView` works things out on demand."""

from functools import cached_property
from typing import Any

from torch import Tensor

from kvcomp.compat import calls
from kvcomp.compat.model import output_projection
from kvcomp.errors import UnsupportedError
from kvcomp.hooks.layer_call import CALL_KEYWORD, LayerCall, Probed


class Source:
    def __init__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], row: int
    ) -> None:
        self._module, self._args, self._kwargs, self._row = module, args, kwargs, row
        call = kwargs[CALL_KEYWORD]
        self._problem = call.problem
        self.rule = call.problem.rule
        self.num_layers = call.step.num_layers
        self.tokens = call.step.rows[row]
        positions = call.problem.layout.queries[row]
        self._real = slice(None) if (positions >= 0).all() else positions >= 0
        self.query_positions = positions[self._real]

    @cached_property
    def queries(self) -> Tensor:
        return self._problem.queries[self._row][:, :, self._real]

    @cached_property
    def hidden_states(self) -> Tensor:
        return calls.attention_input(self._args, self._kwargs)[self._row][self._real]

    @cached_property
    def output_projection(self) -> Tensor:
        return output_projection(self._module).unflatten(0, (*self._problem.queries.shape[1:3], -1))

    @cached_property
    def before_rope(self) -> tuple[Tensor, Tensor]:
        """Queries and keys, captured from the module's own code with the rotation switched off."""
        call = self._kwargs[CALL_KEYWORD]
        call.before_rope = call.before_rope or self._probe()  # once for all rows
        queries, keys = call.before_rope
        return queries[self._row][:, :, self._real], keys[self._row][:, self._real]

    def _probe(self) -> tuple[Any, ...]:
        args, kwargs = calls.without_rotation(self._module, self._args, self._kwargs)
        try:
            self._module.forward(*args, **{**kwargs, CALL_KEYWORD: LayerCall("", probe=True)})
        except Probed as probed:
            return probed.args
        raise UnsupportedError(f"{type(self._module).__name__} did not call its attention.")

    def visible(self, queries: slice, positions: Tensor) -> Tensor:
        """`[H, queries, T]`: the model's mask over entries at `positions`."""
        mask = self.rule.visible(self.query_positions[queries], positions)
        if self._problem.ahead is not None:
            ahead = self._problem.ahead[self._row][self._real][queries][:, self._real]
            mask |= ahead[:, positions].movedim(0, 1) & (positions >= 0)[:, None]
        return mask
