"""Run a script on a pretend accelerator: python pretend.py train.py FLAGS

The device "pretend" is host memory under another device type, so the dispatcher, autograd and DDP's reducer treat it as
they would a GPU. It refuses to mix devices, and notes each time that the host would have to wait for it. It has no
streams, NCCL, autocast, fused kernels or generator of its own, and it is built on torch's private names.
"""

import atexit
import gc
import json
import os
import runpy
import sys
import threading
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _pytree as pytree, backend_registration

NAME, KEY = "pretend", "PrivateUse1"
RANK = os.environ.get("RANK", "0")
READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
COUNTS = Counter()  # of this step: waits and copies, in all and by the function that caused them
STEPS = []  # the counts of each step
PINNED = {}  # by address
ON_HOST = []  # not empty while DDP's reducer is being made
KEPT = []  # registrations end with the objects that made them


class DeviceModule(backend_registration._DummyBackendModule):
    """What torch.cuda is for a GPU. Kernels draw from the CPU's generator."""

    def manual_seed(self, seed):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_properties(self, index):
        return type("Properties", (), {"uuid": f"one for each process: {os.getpid()}"})


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def relabel(shell, tensor, device):
    """Let `shell` show the tensor's memory, as memory of this device."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(device), memory.nbytes())
    storage.keeps_alive = memory
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    as_on_cpu(torch.ops.aten.set_.source_Storage_storage_offset, shell, storage, *layout)
    return shell


def as_on_cpu(operator, *args, **kwargs):
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def to_host(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return relabel(torch.empty(0, dtype=tensor.dtype), tensor, "cpu")


def to_device(tensor):
    return relabel(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor, f"{NAME}:0")


def note(event):
    frames = [f for f in traceback.extract_stack() if "-packages" not in f.filename and f.filename != __file__]
    if frames:  # else it is DDP's C++, which passes each gradient through the host on this device alone
        COUNTS.update([event, f"{event} in {frames[-1].name}"])


def note_step(*_):
    live = sum(isinstance(each, torch.Tensor) and is_on_device(each) for each in gc.get_objects())
    STEPS.append(COUNTS + Counter(live=live))
    COUNTS.clear()


def check_and_note(operator, name, args, kwargs, tensors):
    if name == "copy_":
        is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        if is_on_device(args[0]) != is_on_device(args[1]) and is_blocking:
            note("waits")
        if is_on_device(args[0]) and args[1].is_cpu and args[1].dim():
            note("pinned copies" if args[1].is_pinned() else "unpinned copies")
        return
    is_indexing = name in ("index", "index_put", "index_put_", "_index_put_impl_")
    strays = [tensor for tensor in tensors if tensor.is_cpu and (tensor.dim() or name in ("cat", "stack"))]
    if strays and not (is_indexing and is_on_device(args[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found {NAME}:0 and cpu")
    if name in READ_BACK or (name == "index" and any(tensor.dtype == torch.bool for tensor in tensors[1:])):
        note("waits")


def kernel(operator, *args, **kwargs):
    """Every operator: the CPU's own, on the same memory."""
    name, parameters = operator._schema.name.partition("::")[2], operator._schema.arguments
    if operator.is_view or name in ("set_", "_unsafe_view"):
        return as_on_cpu(operator, *args, **kwargs)
    args = list(args)
    for place, (value, parameter) in enumerate(zip(args, parameters, strict=False)):
        if isinstance(value, int | float) and str(parameter.type) == "Tensor":  # it reaches Python as a bare number
            args[place] = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    check_and_note(operator, name, args, kwargs, tensors)
    views = {id(tensor): to_host(tensor) if is_on_device(tensor) else tensor for tensor in tensors}

    def lowered(value):
        return torch.device("cpu") if isinstance(value, torch.device) else views.get(id(value), value)

    result = operator(*pytree.tree_map(lowered, args), **pytree.tree_map(lowered, kwargs))
    for tensor in tensors:
        if is_on_device(tensor) and tensor.shape != views[id(tensor)].shape:  # an output that the kernel has resized
            relabel(tensor, views[id(tensor)], tensor.device)
    if ON_HOST and name == "empty" and result.dtype == torch.int32:
        return result
    given = {id(views[id(tensor)]): tensor for tensor in tensors}
    return pytree.tree_map_only(
        torch.Tensor, lambda out: given[id(out)] if id(out) in given else to_device(out), result
    )


def collective(operator, *args):
    """Gloo, on the same memory."""
    _, work = operator(*pytree.tree_map(lambda value: to_host(value) if is_on_device(value) else value, args))
    return args[0], work


def pinned(tensor, device=None):
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise RuntimeError("only dense CPU tensors can be pinned")
    COUNTS["pinned in the main thread"] += threading.current_thread() is threading.main_thread()
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)  # as torch does it
    return PINNED.setdefault(copy.data_ptr(), copy) if copy.numel() else copy


def cloned_storage(clone, storage):
    """The device has no allocator."""
    if storage.device.type != NAME:
        return clone(storage)
    return to_device(torch.empty(0, dtype=torch.uint8).set_(storage.keeps_alive).clone()).untyped_storage()


def reducer(make, *args, **kwargs):
    """Its map of used parameters stays on the host. On a device it needs pinned memory, which Python cannot offer."""
    ON_HOST.append(True)
    made = make(*args, **kwargs)
    ON_HOST.clear()
    return made


def through_host(operator, *args):
    """For an operator that would pick a fused kernel."""
    result = operator(*pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(NAME), result)


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
    KEPT.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten", "c10d"))
    every, aten, c10d = KEPT
    every.fallback(kernel, KEY)
    every.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
    for name in ("copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
        aten.impl(name, partial(kernel, getattr(torch.ops.aten, name).default), KEY)
    for key in (KEY, f"Autograd{KEY}"):  # so that .data can be set across devices, as between the CPU and CUDA
        aten.impl("_has_compatible_shallow_copy_type", lambda one, other: True, key)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these are replaced
        for name in ("allreduce_", "broadcast_", "allgather_"):
            c10d.impl(name, partial(collective, getattr(torch.ops.c10d, name).default), KEY)
    aten.impl("gru.input", partial(through_host, torch.ops.aten.gru.input), f"Autograd{KEY}")
    dist.Reducer = partial(reducer, dist.Reducer)
    dist.Backend.backend_capability["gloo"].append(NAME)
    torch.UntypedStorage.clone = lambda storage, clone=torch.UntypedStorage.clone: cloned_storage(clone, storage)
    torch.Tensor.pin_memory = pinned
    torch.Tensor.is_pinned = lambda tensor: tensor.is_cpu and tensor.data_ptr() in PINNED
    torch.accelerator.set_device_index = lambda device: None
    torch.serialization.register_package(
        15, lambda storage: "cpu" if storage.device.type == NAME else None, lambda *_: None
    )


if __name__ == "__main__":
    install()
    if "COUNTS" in os.environ:
        gc.disable()  # so that tensors in a reference cycle stay, and are counted
        register_optimizer_step_post_hook(note_step)
        atexit.register(lambda: Path(f"{os.environ['COUNTS']}-{RANK}.json").write_text(json.dumps(STEPS)))
    sys.argv.pop(0)
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
