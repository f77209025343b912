"""A stand-in for an accelerator. Its tensors lie on the CPU, say that they do not, and refuse what a GPU's would."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("mps", 0)
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "new_tensor"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def memory_of(tensor):
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def is_there(value):
    return isinstance(value, Tensor) and getattr(memory_of(value), "there", False)


def names_it(value):
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == DEVICE.type


def put_there(found):
    for value in tree_leaves(found):
        if isinstance(value, Tensor):
            if value.dtype == torch.float64:
                raise TypeError("A float64 tensor was made on the device, which mps lacks")
            memory_of(value).there = True
    return found


class StandIn(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        given = tree_leaves((args, kwargs))
        asked, tensors = any(map(names_it, given)), [value for value in given if isinstance(value, Tensor)]
        if name in ("device", "_parse_to") or not (asked or any(map(is_there, tensors))):
            return function(*args, **kwargs)
        if name == "__get__" and (asked_for := function.__self__.__name__) in ("device", "is_cpu"):
            return DEVICE if asked_for == "device" else False
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device was read as an array")
        if asked and kwargs.get("generator") is not None:
            raise RuntimeError("The CPU's generator was used on the device")
        to_cpu = name == "cpu" or any(isinstance(it, str | torch.device) and str(it) == "cpu" for it in given)
        args, kwargs = tree_map(lambda value: torch.device("cpu") if names_it(value) else value, (args, kwargs))
        if name in ("to", "cpu", "type_as", "as_tensor"):
            found = function(*args, **kwargs)
            there = asked or (not to_cpu and is_there(tensors[-1]))
            found = found.clone() if is_there(found) != there else found
            return put_there(found) if there else found
        mixed = not all(is_there(value) or not value.dim() for value in tensors)
        if mixed and name not in MAY_MIX and not (name in INDEXING and is_there(args[0])):
            raise RuntimeError(f"{name} was given tensors on the device and on the CPU")
        found = function(*args, **kwargs)
        return found if to_cpu or (name == "copy_" and not is_there(args[0])) else put_there(found)


@contextmanager
def stand_in():
    generator = {"get_rng_state": lambda *_: torch.zeros(1), "set_rng_state": lambda *_: None}
    with (
        patch("qresearch.models.hardware.present_devices", lambda: ["cpu", "mps", "mps:0"]),
        patch.multiple(torch.mps, synchronize=lambda: None, **generator),
        patch("transformers.generation.utils.DeferredStopCheck.is_supported", lambda *_, **__: False),
        StandIn() as mode,
    ):
        yield mode
