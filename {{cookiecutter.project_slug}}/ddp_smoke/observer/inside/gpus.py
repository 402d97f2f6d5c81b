"""Pretend GPUs: whatever is put on one stays on the CPU, and we remember where it was meant to be."""

from __future__ import annotations

import importlib
import json
import os
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device

from ddp_smoke.observer import events
from ddp_smoke.observer.inside.patching import wrap

Device = torch.device
LIST = "CUDA_VISIBLE_DEVICES"
SPAWN = "DDP_SMOKE_SPAWN"  # this variable tells a process of the mp.spawn call that started it
AT_THE_START = dict(os.environ)
RANDOM = "rand randn randint randperm normal".split()
FACTORIES = """arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full
    full_like hamming_window hann_window kaiser_window linspace logspace ones ones_like rand_like randint_like
    randn_like range scalar_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor tril_indices
    triu_indices zeros zeros_like""".split()
METHODS = "new_empty new_full new_ones new_tensor new_zeros".split()


@dataclass
class State:
    current: int = 0
    listed: str | bool | None = None  # CUDA reads the list once, at its first use. False if there was none
    used: set[str] = field(default_factory=set)
    last_used: str | None = None  # empty for the CPU
    generator: torch.Generator | None = None  # only if the script seeds the GPU differently from the CPU
    modules: Any = field(default_factory=weakref.WeakKeyDictionary)  # each one's GPU, and the line that put it there


state = State()


def launcher() -> dict[str, Any]:
    """What started this process: how many processes torchrun started, and mp.spawn's line and count."""
    torchrun = int(AT_THE_START.get("LOCAL_WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in AT_THE_START else 0
    return {"torchrun": torchrun, "spawn": json.loads(os.environ.get(SPAWN, "null")), "argv": sys.argv}


def visible() -> list[str]:
    """The machine's names for the GPUs that this process sees."""
    names = os.environ.get(LIST) if state.listed is None else state.listed
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip() not in ("", "-1")]
    return [str(index) for index in range(int(os.environ[events.GPUS]))]


def provide(count: int) -> None:
    """Unless the user said how many GPUs there are, there are as many as the command asks for."""
    if not os.environ.get(events.GPUS_GIVEN):
        os.environ[events.GPUS] = str(max(count, int(os.environ[events.GPUS])))


def index_of(device: Any) -> int | None:
    """None if it is not a GPU."""
    if isinstance(device, Integral) and not isinstance(device, bool):
        return int(device) if int(device) >= 0 else None
    if isinstance(device, (str, Device)) and str(device).startswith("cuda"):
        return int(str(device).partition(":")[2] or state.current)
    return None


def name_of(index: int) -> str:
    if state.listed is None:
        state.listed = os.environ.get(LIST, False)
    if index >= len(visible()):
        provide(index + 1)
    if index >= len(visible()):
        events.record("no_such_gpu", index=index, count=len(visible()), listed=state.listed, **launcher())
        raise RuntimeError("CUDA error: invalid device ordinal")
    return visible()[index]


def place(device: Any) -> Any:
    """Return the device that stands in for this one."""
    index = index_of(device)
    if index is None:
        state.last_used = "" if isinstance(device, (str, Device)) else state.last_used
        return Device("cpu") if isinstance(device, int) and device == -1 else device  # from get_device()
    state.last_used = name_of(index)
    if state.last_used not in state.used:
        state.used.add(state.last_used)
        events.record("placed", gpu=state.last_used, count=len(visible()), listed=state.listed)
    return Device("cpu")


def is_torch(frame: types.FrameType) -> bool:
    """Apart from torchrun, which counts the GPUs for `--nproc_per_node=gpu`."""
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] == "torch" and module != "torch.distributed.run"


def for_scripts(module: Any, name: str, value: Any) -> None:
    """Everything but torch itself gets `value` for `module.name`. Torch must not believe in the GPUs."""
    values = [value]

    def get(_: Any) -> Any:
        return vars(module)[name] if is_torch(sys._getframe(1)) else values[-1]

    if type(module) is types.ModuleType:
        by_name = {"__reduce__": lambda _: (importlib.import_module, (module.__name__,))}  # for cloudpickle
        module.__class__ = type("module", (types.ModuleType,), by_name)
    setattr(type(module), name, property(get, lambda _, new: values.append(new)))


def class_like(real: type, make: Callable[..., Any]) -> type:
    """A stand-in for a class that cannot be patched. It makes, and recognises, objects of the real one."""

    class Like(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return make(*arguments, **keywords)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    return Like(real.__name__, (), {"__module__": "torch"})


def new_device(*arguments: Any, **keywords: Any) -> torch.device:
    is_index = len(arguments) == 1 and isinstance(arguments[0], Integral)
    return Device("cuda", arguments[0]) if is_index else Device(*arguments, **keywords)


def make_on_cpu(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    keywords.pop("pin_memory", None)
    if "device" in keywords:
        is_random_on_gpu = make.__name__ in RANDOM and index_of(keywords["device"]) is not None
        if is_random_on_gpu and state.generator and not keywords.get("generator"):
            keywords["generator"] = state.generator
        keywords["device"] = place(keywords["device"])
    return make(*arguments, **keywords)


def patch_factories() -> None:
    # These tables know torch's functions by identity, and are filled at their first use.
    torch.utils._device._device_constructors()
    torch.jit._builtins._get_builtin_table()
    for name in RANDOM + FACTORIES:
        wrap(torch, name)(make_on_cpu)
        getattr(torch, name).__qualname__ = name  # for pickle
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    for name in ("fftfreq", "rfftfreq"):
        wrap(torch.fft, name)(make_on_cpu)
    for name in METHODS:
        wrap(torch.Tensor, name)(make_on_cpu)
    generator = torch.Generator
    for_scripts(torch, "Generator", class_like(generator, lambda device="cpu": generator(place(device))))
    for_scripts(torch, "device", class_like(Device, new_device))

    @wrap(torch.utils._device.DeviceContext, "__init__")  # set_default_device, and `with torch.device(...)`
    def _(old: Any, self: Any, device: Any) -> None:
        old(self, place(device))


def cpu_type(name: Any) -> Any:
    return name.replace(".cuda", "") if isinstance(name, str) else name


def patch_tensors() -> None:
    @wrap(torch.Tensor, "to")
    def _(old: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
        return make_on_cpu(old, self, *map(place, arguments[:1]), *arguments[1:], **keywords)

    @wrap(torch.Tensor, "cuda")
    def _(old: Any, self: Any, device: Any = None, non_blocking: bool = False, **keywords: Any) -> Any:
        return self.to("cuda" if device is None else device, **keywords)

    @wrap(torch.Tensor, "type")
    def _(old: Any, self: Any, dtype: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return old(self, cpu_type(dtype), *arguments, **keywords)

    def is_cuda(self: Any) -> bool:
        """Libraries would go on to call their CUDA kernels, so only the user's own code is told yes."""
        frame = sys._getframe(1)
        return bool(state.used) and events.user_lines()[:1] == [f"{frame.f_code.co_filename}:{frame.f_lineno}"]

    wrap(torch, "set_default_tensor_type")(lambda old, name: old(cpu_type(name)))
    wrap(torch.Tensor, "pin_memory")(lambda old, self, *_, **__: self)
    wrap(torch.Tensor, "record_stream")(lambda *_: None)
    torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]
    lazy: Any = torch.nn.UninitializedParameter  # the list is shared with buffers
    lazy._allowed_methods.extend([torch.Tensor.to, torch.Tensor.type])


def patch_models() -> None:
    @wrap(torch.nn.Module, "to")
    def _(old: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
        arguments = (keywords.pop("device"), *arguments) if "device" in keywords else arguments
        if arguments and isinstance(arguments[0], Integral):
            arguments = (new_device(arguments[0]), *arguments[1:])
        return old(self, *arguments, **keywords)

    @wrap(torch.nn.Module, "_apply")
    def _(old: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
        state.last_used = None
        result = old(self, *arguments, **keywords)
        if state.last_used is not None and self._parameters:
            state.modules[self] = (state.last_used, next(iter(events.user_lines()), ""))
        return result

    def load(old: Any, f: Any, map_location: Any = None, *arguments: Any, **keywords: Any) -> Any:
        place(map_location)
        return old(f, "meta" if str(map_location) == "meta" else "cpu", *arguments, **keywords)

    wrap(torch, "load")(load)
    if hasattr(torch.jit, "load"):  # torch 2.16 removed TorchScript
        wrap(torch.jit, "load")(load)


def install() -> None:
    patch_factories()
    patch_tensors()
    patch_models()
