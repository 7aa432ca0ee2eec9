"""The method library. Each press uses kvcomp's public names only, as yours would."""

from presses.adakv import AdaKVPress
from presses.keydiff import KeyDiffPress
from presses.knorm import KnormPress
from presses.per_layer import PerLayerCompressionPress
from presses.pyramidkv import PyramidKVPress
from presses.random import RandomPress
from presses.snapkv import SnapKVPress
from presses.streaming_llm import StreamingLLMPress

__all__ = [
    "AdaKVPress",
    "KeyDiffPress",
    "KnormPress",
    "PerLayerCompressionPress",
    "PyramidKVPress",
    "RandomPress",
    "SnapKVPress",
    "StreamingLLMPress",
]
