"""Lines of codes as version 1 wrote them. Whole files that it wrote are in tests/release."""

import pytest
import torch

from kvcomp.cache.codecs import Encoded, codec_from_json
from kvcomp.engine.context_file_v1 import upgraded


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "size, groups", [(16, 1), (15, 1), (63, 1), (96, 1), (128, 2), (127, 2), (255, 4)]
)
def test_every_size_decodes_to_what_version_1_read(bits, size, groups):
    generator, width = torch.Generator().manual_seed(size), size + size % 2
    codes = torch.randint(2**bits, (5, width), generator=generator, dtype=torch.uint8)
    scale, zero = torch.rand(2, 5, groups, 1, generator=generator)
    expected = ((codes.view(5, groups, -1) - zero) * scale).flatten(1)[:, :size]
    packed = codes if bits == 8 else codes[:, : width // 2] << 4 | codes[:, width // 2 :]
    lines = torch.cat([packed, torch.cat([scale, zero], 2).flatten(1).view(torch.uint8)], 1)

    tensors, header = upgraded({"kept.0.keys": lines}, {"bits": bits, "sizes": {"0": [size, 16]}})
    codec = codec_from_json(header["segments"]["0"][0]["keys"]["codec"])
    encoded = Encoded(tensors["kept.0.0.keys"][None], tensors["kept.0.0.keys.scales"][None])
    torch.testing.assert_close(codec.decode(encoded, torch.arange(5)[None], size)[0], expected)
