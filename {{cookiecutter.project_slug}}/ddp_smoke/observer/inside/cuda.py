"""What torch.cuda and torch.accelerator answer for the pretend GPUs. Mixed precision runs in float32, uncompiled."""

from __future__ import annotations

import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from ddp_smoke.observer.inside.gpus import for_scripts, index_of, is_torch, name_of, state, visible
from ddp_smoke.observer.inside.patching import wrap

MEMORY = 80 * 2**30
PROPERTIES = SimpleNamespace(name="Pretend GPU", major=8, minor=0, total_memory=MEMORY, multi_processor_count=108)
NO_EFFECT = """init synchronize empty_cache ipc_collect set_stream set_rng_state set_rng_state_all
    reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
    set_per_process_memory_fraction set_sync_debug_mode""".split()
ZERO = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached
    utilization memory_usage""".split()
TENSOR_TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double".split()


def always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class Stream(nullcontext):
    """Also an Event. The CPU does each thing when it is asked, so there is nothing to wait for."""

    synchronize = wait = wait_stream = wait_event = always(None)
    query = always(True)
    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)
        self.record()

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def record_event(self, event: Any = None) -> Any:
        return event or Stream()

    def elapsed_time(self, end: Stream) -> float:
        return 1000 * (end.time - self.time)


def set_device(device: Any) -> None:
    if (index := index_of(device)) is not None:
        name_of(index)
        state.current = index


@contextmanager
def on_device(device: Any) -> Iterator[None]:
    before = state.current
    set_device(device)
    try:
        yield
    finally:
        state.current = before


def seed_gpu(seed: int) -> None:
    """torch.manual_seed calls this too, and gives both the same seed."""
    is_the_cpus = is_torch(sys._getframe(1)) or seed == torch.initial_seed()
    state.generator = None if is_the_cpus else torch.Generator().manual_seed(int(seed))


def patch_answers() -> None:
    answers = dict.fromkeys(NO_EFFECT, always(None)) | dict.fromkeys(ZERO, always(0))
    answers |= dict.fromkeys(["set_device", "set_device_index", "set_device_idx"], set_device)
    answers |= dict.fromkeys(["current_device", "current_device_index", "current_device_idx"], lambda: state.current)
    answers |= dict.fromkeys(["Stream", "Event", "stream", "current_stream", "default_stream"], Stream)
    answers |= dict.fromkeys(["device", "device_index"], on_device)
    answers |= dict.fromkeys(["mem_get_info", "get_memory_info"], always((MEMORY, MEMORY)))
    answers |= {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in TENSOR_TYPES}
    answers |= {
        "is_available": lambda: bool(visible()),
        "device_count": lambda: len(visible()),
        "current_accelerator": lambda check_available=False: torch.device("cuda") if visible() else None,
        "is_initialized": lambda: state.listed is not None,
        "manual_seed": seed_gpu,
        "manual_seed_all": seed_gpu,
        "is_bf16_supported": always(True),
        "is_current_stream_capturing": always(False),
        "get_device_name": always(PROPERTIES.name),
        "get_device_capability": always((PROPERTIES.major, PROPERTIES.minor)),
        "get_device_properties": always(PROPERTIES),
        "get_rng_state": lambda device="cuda": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": lambda: [torch.cuda.get_rng_state() for _ in visible()],
        "initial_seed": torch.initial_seed,
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": always(""),
    }
    packages = [torch.cuda, *([torch.accelerator] if hasattr(torch, "accelerator") else [])]
    for module in packages:
        vars(module).update(is_available=always(False), device_count=always(0))  # even if this machine has GPUs
    for module in [*packages, torch.cuda.memory, torch.cuda.random]:
        for name in answers.keys() & vars(module).keys():
            for_scripts(module, name, answers[name])
    # Torch calls these for the script, as in manual_seed and fork_rng.
    for name in ("manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state", "set_device"):
        vars(torch.cuda)[name] = answers[name]
    for name in vars(torch).keys() & {"Stream", "Event"}:
        for_scripts(torch, name, Stream)
    vars(torch.cuda.nvtx).update(range_push=always(0), range_pop=always(0), mark=always(None))
    vars(torch.cuda.profiler).update(start=always(None), stop=always(None))
    vars(torch.backends.cudnn.m).update(version=always(90100), is_available=always(True))  # type: ignore[attr-defined]
    for_scripts(torch.version, "cuda", torch.version.cuda or "12.1")
    for_scripts(torch.cuda.nccl, "version", always((2, 18, 1)))


def patch_precision() -> None:
    @wrap(torch.autocast, "__init__")
    def _(
        old: Any, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any
    ) -> None:
        # A script that takes the type from a tensor says "cpu". Half precision is very slow there.
        is_for_gpu = device_type.startswith("cuda") or bool(state.used)
        if not is_for_gpu:
            return old(self, device_type, dtype, enabled, *rest, **more)
        old(self, "cpu", None, False, *rest, **more)
        if hasattr(torch, "set_autocast_dtype"):  # from torch 2.4: half inputs are cast to meet float32 weights
            self.fast_dtype, self._enabled = torch.float32, enabled

    if hasattr(torch.amp, "GradScaler"):  # before torch 2.3, the scaler turns itself off

        @wrap(torch.amp.GradScaler, "__init__")
        def _(old: Any, self: Any, device: Any = "cuda", *arguments: Any, **keywords: Any) -> None:
            old(self, "cpu", *arguments, **keywords)

    def unfused(old: Any, *arguments: Any, **keywords: Any) -> None:
        old(*arguments, **{name: value for name, value in keywords.items() if name not in ("fused", "capturable")})

    for name in ("Adam", "AdamW", "SGD", "Adagrad"):
        wrap(getattr(torch.optim, name), "__init__")(unfused)


@functools.wraps(torch.compile)
def uncompiled(model: Any = None, **_: Any) -> Any:
    if isinstance(model, torch.nn.Module):  # it keeps `_orig_mod`, in attributes and in saved keys
        from torch._dynamo.eval_frame import OptimizedModule

        return OptimizedModule(model, lambda forward: forward)  # type: ignore[arg-type]
    return uncompiled if model is None else model


def install() -> None:
    patch_answers()
    patch_precision()
    for_scripts(torch, "compile", uncompiled)
    wrap(torch.nn.Module, "compile")(always(None))
