"""Tensors stay on the CPU, and each storage carries a label that says where it pretends to be.

`.device`, `.is_cuda`, `.to` and `device=` follow the labels, and an operation that CUDA would
refuse for mixing devices raises.
"""

import ctypes
from collections import Counter
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
_CONTAINERS = (tuple, list, dict)
_MOST_PAGEABLE_BYTES = 2**16  # that CUDA copies to a device without waiting for it
_FOLLOW_FIRST = {
    "copy_", "__set__", "__deepcopy__", "_has_compatible_shallow_copy_type", "view_as", "expand_as",
    "reshape_as", "grad", "backward", "new_tensor",
}  # fmt: skip
_DRAWS = {
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "multinomial", "bernoulli",
    "normal", "bernoulli_", "exponential_", "normal_", "random_", "uniform_",
}  # fmt: skip


def tensors_in(item, found=None):
    """It runs for every operation, so it makes a single list."""
    found = [] if found is None else found
    if isinstance(item, Tensor):
        found.append(item)
    elif isinstance(item, _CONTAINERS):
        for part in item.values() if isinstance(item, dict) else item:
            tensors_in(part, found)
    return found


def where(tensor):
    with torch._C.DisableTorchFunction():
        label = getattr(tensor.untyped_storage(), "_label", None)
        return tensor.device if label is None else label.device


class _Label:
    """It lives as long as its storage, and so can keep the account of the device's memory."""

    def __init__(self, device, size, allocated):
        self.device, self._size, self._allocated = device, size, allocated
        allocated[device.index] += size

    def __del__(self):
        self._allocated[self.device.index] -= self._size


class Labels(TorchFunctionMode):
    def __init__(self, tally, devices):
        super().__init__()
        self._tally, self.devices, self.current = tally, devices, 0
        self.allocated, self.peak = Counter(), Counter()  # bytes, by the device's index
        self.generators = ()
        self.pinned = WeakValueDictionary()  # the storages that `empty` made, by address

    def named(self, device):
        """A `torch.device` with its index, from anything that torch takes for one."""
        with torch._C.DisableTorchFunction():
            device = torch.device("cuda", device) if type(device) is int else torch.device(device)
            if device.type != "cuda":
                return device
            index = self.current if device.index is None else device.index
            if index >= self.devices:
                raise RuntimeError(f"CUDA error: invalid device ordinal {index} (pretend)")
            return torch.device("cuda", index)

    def label(self, result, device, except_for=()):
        """Put the tensors of `result` on `device`, but for those that share storage with others."""
        if device.type != "cuda":
            return result
        with torch._C.DisableTorchFunction():
            held = [x.untyped_storage() for x in except_for]
            for storage in (x.untyped_storage() for x in tensors_in(result)):
                if not any(storage is x for x in held) and not hasattr(storage, "_label"):
                    storage._label = _Label(device, storage.nbytes(), self.allocated)
        self.peak[device.index] = max(self.peak[device.index], self.allocated[device.index])
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        try:
            return self._call(function, getattr(function, "__name__", ""), args, dict(kwargs or {}))
        finally:
            self._tally.on_device, self._tally.host_tensors = False, []

    def _call(self, function, name, args, kwargs):
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "get_device":
            return where(args[0]).index if where(args[0]).type == "cuda" else -1
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.untyped_storage()._is_pinned = True
            return pinned
        if function is torch.device or name == "_parse_to":
            if args and type(args[0]) is int:
                args = (self.named(args[0]), *args[1:])
            return function(*args, **kwargs)

        if name == "as_tensor" and "__cuda_array_interface__" in getattr(args[0], "__dict__", ()):
            return self._mapped(args[0], self.named(kwargs["device"]))
        if kwargs.pop("pin_memory", None) and name == "empty":
            pinned = function(*args, **kwargs)
            pinned.untyped_storage()._is_pinned = True
            self.pinned[pinned.data_ptr()] = pinned.untyped_storage()
            return pinned
        tensors = tensors_in((args, kwargs))
        places = [where(x) for x in tensors]
        asked = None if kwargs.get("device") is None else self.named(kwargs["device"])
        if asked is not None and asked.type == "cuda":
            kwargs["device"] = CPU
        if name in ("__getitem__", "__setitem__"):
            target = self._indexed(*args)
        elif name in _FOLLOW_FIRST:
            target = asked or places[0]
        else:
            target = asked or _common_device(name, tensors, places)
        if name in _DRAWS:
            self._choose_generator(kwargs, target)
        self._note_transfers(name, args, kwargs, places, target)
        if name == "as_tensor" and places and places[0] != target:
            function = _copying(function)
        if target.type != "cuda":
            return function(*args, **kwargs)

        self._tally.on_device = True
        self._tally.host_tensors = [x for x, at in zip(tensors, places, strict=True) if at == CPU]
        if name in ("mm", "bmm") and "out_dtype" in kwargs:  # which only CUDA has
            return self.label(self._wide_product(function, *args, **kwargs), target)
        result = function(*args, **kwargs)
        if name == "grad":
            inputs = tensors_in(args[1])
            return tuple(self.label(x, where(like)) for x, like in zip(result, inputs, strict=True))
        return self.label(result, target, except_for=tensors)

    def _mapped(self, owner, device):
        """Pinned bytes as a tensor on the device, which takes none of its memory."""
        interface = owner.__cuda_array_interface__
        (address, _), (size,) = interface["data"], interface["shape"]
        assert interface["typestr"] == "|u1" and self.pinned[address].nbytes() >= size
        memory = (ctypes.c_ubyte * size).from_address(address)
        memory.owner = owner
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        tensor.untyped_storage()._label = _Label(device, 0, self.allocated)
        return tensor

    def _attribute(self, getter, tensor):
        field = getattr(getter.__self__, "__name__", "")
        if field == "device":
            return where(tensor)
        if field in ("is_cuda", "is_cpu"):
            return where(tensor).type == field.removeprefix("is_")
        return self.label(getter(tensor), where(tensor)) if field == "grad" else getter(tensor)

    def _moved(self, name, tensor, args, kwargs):
        home, copy, dtype = where(tensor), kwargs.pop("copy", False), None
        blocking, layout = not kwargs.get("non_blocking"), kwargs.get("memory_format")
        if name == "cpu":
            target = CPU
        elif name == "cuda":
            index = args[0] if args else kwargs.get("device")
            target = self.named("cuda" if index is None else index)
        elif args and isinstance(args[0], Tensor):
            target, dtype = where(args[0]), args[0].dtype
        else:
            args = [self.named(x) if type(x) is int else x for x in args]
            if type(kwargs.get("device")) is int:
                kwargs["device"] = self.named(kwargs["device"])
            target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
            target, blocking = home if target is None else self.named(target), not non_blocking
        kinds = {home.type, target.type}
        if home == CPU and tensor.nbytes > _MOST_PAGEABLE_BYTES:
            blocking |= not hasattr(tensor.untyped_storage(), "_is_pinned")
        # A graph would hold the address of the host's tensor, which is soon freed.
        if (blocking or self._tally.recording is not None) and kinds == {"cpu", "cuda"}:
            self._tally.wait()
        self._tally.on_device = "cuda" in kinds
        result = tensor.to(
            CPU if target.type == "cuda" else target,
            dtype or tensor.dtype,
            copy=copy or target != home,
            memory_format=layout or torch.preserve_format,
        )
        if not blocking and home.type == "cuda" and target == CPU:
            self._arrive_later(result)
        return self.label(result, target)

    def _arrive_later(self, copy):
        """A copy to the host holds nonsense until the host has waited for it."""
        self._tally.on_device = False
        if copy.dtype != torch.bfloat16:  # which numpy lacks
            memory = copy.detach().numpy()
            self._tally.enqueue("download", partial(np.copyto, memory, memory.copy()))
            memory[...] = 113

    def _indexed(self, tensor, index, *value):
        """Indices on the host are allowed, but copying them over waits, as a mask's size does."""
        home, indices = where(tensor), tensors_in(index)
        if any(where(x) not in (CPU, home) and x.ndim for x in indices):
            raise RuntimeError(f"indices should be either on cpu or on {home} (pretend)")
        parts = index if isinstance(index, tuple) else (index,)
        listed = any(isinstance(x, list) for x in parts)
        gathers = listed or any(x.ndim for x in indices)
        source = where(value[0]) if value and isinstance(value[0], Tensor) else CPU
        is_number = bool(value) and source == CPU and not getattr(value[0], "ndim", 0)
        if value and gathers and source != home and not is_number:
            raise RuntimeError(f"index_put: tensors on {home} and {source} (pretend)")

        masks = [x for x in indices if x.dtype == torch.bool]
        if home == CPU:
            waits = source != CPU or any(where(x) != CPU for x in indices)
        elif is_number and len(masks) == len(indices) == 1 and where(masks[0]) == home:
            waits = False  # it becomes `masked_fill_`
        elif gathers:
            waits = listed or masks or is_number or any(where(x) == CPU and x.ndim for x in indices)
        else:
            waits = value and source == CPU and not is_number
        if waits:
            self._tally.wait()
        return home

    def _note_transfers(self, name, args, kwargs, places, target):
        """Copies between host and device that no operation of torch's shows."""
        on_device = any(at.type == "cuda" for at in places)
        if name in ("numpy", "__array__") and on_device and not kwargs.get("force"):
            raise TypeError("can't convert cuda tensor to numpy (pretend)")
        if name in ("tolist", "numpy", "__repr__"):
            waits = on_device
        elif name == "copy_":
            blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
            waits = blocking and {at.type for at in places} == {"cpu", "cuda"}
        elif name == "as_tensor" and isinstance(args[0], Tensor):
            waits = {places[0].type, target.type} == {"cpu", "cuda"}
        else:
            waits = name in ("tensor", "as_tensor", "new_tensor") and target.type == "cuda"
        if waits:
            self._tally.wait()

    def _choose_generator(self, kwargs, target):
        given = kwargs.get("generator")
        if given is not None and given.device.type != target.type and target.type != "meta":
            raise RuntimeError(
                f"Expected a '{target.type}' generator; got {given.device} (pretend)"
            )
        if given is None and target.type == "cuda":
            kwargs["generator"] = self.generators[target.index]

    def _wide_product(self, product, left, right, out_dtype):
        if left.dtype != right.dtype or left.element_size() != 2 or out_dtype != torch.float32:
            raise RuntimeError(f"out_dtype: {left.dtype} by {right.dtype} to {out_dtype} (pretend)")
        if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
            raise RuntimeError("A product with out_dtype has no derivative (pretend)")
        self._tally.on_device = False
        self._tally.operation(product.__name__)
        result = product(left.float(), right.float())
        self._tally.record(lambda: result.copy_(product(left.float(), right.float())))
        return result


def _common_device(name, tensors, places):
    """A number on the host may join tensors anywhere."""
    used = {at for x, at in zip(tensors, places, strict=True) if at != CPU or x.ndim}
    if len(used) > 1 and any(at.type == "cuda" for at in used):
        raise RuntimeError(f"{name}: tensors on {sorted(map(str, used))} (pretend)")
    return next(iter(used), CPU)


def _copying(function):
    return lambda *args, **kwargs: function(*args, **kwargs).clone()
