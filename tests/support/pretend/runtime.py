"""The calls of `torch.cuda` that kvcomp, transformers and accelerate make."""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

NAME = "Pretend GPU"
_HostGenerator = torch.Generator


def replacements(labels, tally, capability, memory):
    """`{module: {name: stand-in}}`."""

    def index(device=None):
        return labels.named("cuda" if device is None else device).index

    def set_device(device):
        labels.current = index(device)

    @contextmanager
    def on_device(device):
        before = labels.current
        if device != -1:
            set_device(device)
        try:
            yield
        finally:
            labels.current = before

    def properties(device=None):
        return SimpleNamespace(
            name=NAME, uuid=f"pretend-{index(device)}", major=capability[0], minor=capability[1],
            total_memory=memory, multi_processor_count=132,
        )  # fmt: skip

    def allocated(device=None):
        return labels.allocated[index(device)]

    def peak(device=None):
        return labels.peak[index(device)]

    def reset_peak(device=None):
        labels.peak[index(device)] = allocated(device)

    def synchronize(*_, **__):
        tally.wait()

    def nothing(*_, **__):
        return None

    class Stream:
        __init__ = wait_stream = wait_event = nothing

    class Event:
        __init__ = wait = nothing

        def record(self, stream=None):
            self._time, self._issued = time.perf_counter(), tally.issued

        def synchronize(self):
            tally.wait(until=self._issued)

        def elapsed_time(self, end):
            return 1000 * (end._time - self._time)

    Stream.synchronize = synchronize

    class AnyGenerator(type(_HostGenerator)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, _HostGenerator)

    class Generator(_HostGenerator, metaclass=AnyGenerator):
        """A generator of the host's that may say it is on a device."""

        def __new__(cls, device="cpu"):
            if labels.named(device).type != "cuda":
                return _HostGenerator(device)
            generator = super().__new__(cls)
            generator._device = labels.named(device)
            return generator

        def __init__(self, device="cpu"):
            pass

        @property
        def device(self):
            return self._device

    def seed_all(seed):
        for generator in labels.generators:
            generator.manual_seed(seed + 1)  # a GPU draws other numbers than the host does

    labels.generators = tuple(Generator(index) for index in range(labels.devices))
    seed_all(0)
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: capability[0] >= 8,
        "init": nothing,
        "device_count": lambda: labels.devices,
        "current_device": lambda: labels.current,
        "set_device": set_device,
        "device": on_device,
        "get_device_capability": lambda device=None: capability,
        "get_device_name": lambda device=None: NAME,
        "get_device_properties": properties,
        "mem_get_info": lambda device=None: (memory - allocated(device), memory),
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": synchronize,
        "synchronize": synchronize,
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "default_generators": labels.generators,
        "manual_seed_all": seed_all,
    }
    accelerator = {"synchronize": synchronize}
    return {torch.cuda: cuda, torch.accelerator: accelerator, torch: {"Generator": Generator}}
