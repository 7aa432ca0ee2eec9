"""Every shipped press config on a pretend GPU: what runs, and how often the host waits."""

from pathlib import Path

import accelerate
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from kvcomp.attention import gather, masked
from tests.presses.learned import published
from tests.support.engine import Bench
from tests.support.pretend import PretendCuda
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:CriticalKV assumes", "ignore:Keys that")

CONFIGS = {x.stem: x for x in sorted((Path(__file__).parents[2] / "configs/press").glob("*.yaml"))}
del CONFIGS["none"]
LAYERS = 3
TEXT = "The ferry leaves at 7:40, and then it rains all day. " * 3
# So that each press has something to do on a short text.
EVICTS_SOON = {"compression_interval": 2, "target_size": 50}
SETTINGS = {
    "per_layer_knorm": {"compression_ratios": [0.2, 0.5, 0.7]},
    "finch": {"question_length": 8},
    "simlayerkv": {"lazy_threshold": 0.01, "n_recent": 20},
    "lagkv": {"lag_size": 16},
    "cam_streaming_llm": EVICTS_SOON,
    "decoding_keydiff": EVICTS_SOON,
    "ratio_decoding_keydiff": {"compression_interval": 2},
    "rkv": {"compression_interval": 2},
    "duo_attention": {"sink_size": 4, "recent_size": 8},
}
LAYOUT_OF = {"dms_kvzap": "kvzap", "restorekv_plus": "restorekv"}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def load(name):
        config = OmegaConf.load(CONFIGS[name])
        for default in config.pop("defaults", []):
            if default != "_self_":
                inner, field = default.split("@")
                config[field] = load(inner)
        return OmegaConf.merge(config, SETTINGS.get(name, {}))

    def build(name):
        config = load(name)
        learned = config.press if name == "dms_kvzap" else config
        if "weights" in learned:
            layout = getattr(published, LAYOUT_OF.get(name, name))
            learned.weights = str(layout(tmp_path_factory.mktemp(name) / "weights"))
        whole = OmegaConf.create({"ratio": 0.5, "budget": None, "seed": 0, "press": config})
        return instantiate(whole.press, _convert_="all")

    return build


def split_model(**sizes):
    """The first layer on one GPU, and the others on a second, as a `device_map` leaves it."""
    model = tiny_model(attention="sdpa", **sizes).bfloat16()
    places = {f"model.layers.{index}": min(index, 1) for index in range(LAYERS)}
    places |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    return accelerate.dispatch_model(model, places)


@pytest.fixture(scope="module")
def cuda():
    with PretendCuda(devices=2) as pretend:
        pretend.computed_by(gather, "attend", lambda x: masked.attend(x, fused=False))
        yield pretend


@pytest.fixture(scope="module")
def bench(cuda):
    return Bench(split_model())


@pytest.mark.parametrize("name", CONFIGS)
def test_x(name, build, cuda, bench):
    press = build(name)
    bench.compress(TEXT, [press])
    with cuda.counting() as counts:
        cs = bench.compress(TEXT, [press])
    with cuda.counting() as c2:
        bench.ask(cs, ["When?"], 4)
    print(
        "\nX",
        name,
        round(counts.waits.total() / LAYERS, 1),
        counts.operations.total() // LAYERS,
        counts.launches.total(),
        {k.split("/")[1]: v for k, v in counts.waits.items() if "checks" not in k},
        "STEP",
        c2.waits.total(),
        {
            k: v
            for k, v in c2.waits.items()
            if "sampling" not in k
            and "gather" not in k
            and "accel" not in k
            and "operations" not in k
        },
    )
