"""KVgrad (OpenReview cg1wTCJjjk)."""

from collections.abc import Callable

from torch import Tensor

from kvcomp import ContextView, LayerView
from presses._maths import projected_norms
from presses.kvzip import KVzipPress


class KVgradPress(KVzipPress):
    """Score as KVzip does, but weigh attention by how far it moves the last layer's output.

    The arguments are those of [`KVzipPress`][presses.KVzipPress].
    """

    def __init__(
        self,
        compression_ratio: float = 0.0,
        layerwise: bool = False,
        n_sink: int = 4,
        chunk_size: int = 512,
        *,
        budget: int | None = None,
        protect_prefix: bool = True,
    ) -> None:
        super().__init__(
            compression_ratio,
            layerwise,
            n_sink,
            False,
            chunk_size,
            budget=budget,
            protect_prefix=protect_prefix,
        )

    def score_chunk(
        self, context: ContextView, replay: Tensor, reduced: Callable[[LayerView], LayerView]
    ) -> dict[int, tuple[Tensor, Tensor]]:
        layers = {}

        def observe(layer: LayerView) -> None:
            layer = reduced(layer)
            layers[layer.index] = layer, projected_norms(layer, order=2)

        gradients = context.replay(replay, observe, lambda output: output.float().square().sum())
        results = {}
        for index, (layer, norms) in layers.items():
            peaks = layer.attention_peaks(query_weights=gradients[index].float().norm(dim=-1))
            results[index] = layer.positions, (peaks * norms).amax(1)
        return results
