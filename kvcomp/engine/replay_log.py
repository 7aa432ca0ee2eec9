"""Replays that have run over the whole context, kept for the other cells of a sweep.

A press that fits new entries needs a replay's queries anew for each size, and so cannot share
them as it would share a score.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kvcomp.cache.measure import held_bytes
from kvcomp.cache.recent import TokenInputs
from kvcomp.engine.attended import AttendedLayer

OnLayer = Callable[[AttendedLayer], None]


class ReplayLog:
    def __init__(self, room_bytes: int) -> None:
        """Once the room is used up, further replays run again for each press that asks."""
        self._room = room_bytes
        self._replays: dict[tuple[int, ...], list[AttendedLayer]] = {}

    def replay(self, ids: Tensor, on_layer: OnLayer, run: Callable[[OnLayer], object]) -> None:
        """Give `on_layer` each layer of the replay of `ids`: from the log, or else from `run`."""
        key = tuple(ids.tolist())
        if key in self._replays:
            for layer in self._replays[key]:
                on_layer(_copied(layer))
            return
        layers: list[AttendedLayer] = []

        def record(layer: AttendedLayer) -> None:
            if self._room > 0:
                layers.append(own := _copied(layer))
                self._room -= held_bytes([own.tail_keys, own.tail_values, *own.new])
            on_layer(layer)

        run(record)
        if self._room > 0:
            self._replays[key] = layers


def _copied(layer: AttendedLayer) -> AttendedLayer:
    """So that no press can write to what another will read."""
    return replace(
        layer,
        tail_keys=layer.tail_keys.clone(),
        tail_values=layer.tail_values.clone(),
        new=TokenInputs(*(tensor.clone() for tensor in layer.new)),
    )
