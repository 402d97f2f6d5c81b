"""Find, on the CPU, what would fail only on an accelerator, by following which tensors would be there.

Those of the model and the batch would, and they report the device cpu:0, so that `device=x.device` shows too.
"""

from __future__ import annotations

import copy
import sys
import sysconfig
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddp_smoke import Failure, NotChecked
from ddp_smoke.launching import Lab
from ddp_smoke.tensors import joined, leaving_no_trace, named_leaves

PRETEND = torch.device("cpu", 0)
DEVICE, HOST, UNKNOWN = "device", "host", "unknown"
MAY_MIX = {  # these take tensors from the host beside those on a device
    *("to", "type_as", "copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "tensor", "as_tensor"),
    *("tensor_split", "ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh"),
    *("rnn_relu", "__set__", "_has_compatible_shallow_copy_type"),
}
INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")  # a device tensor takes indices from the host


class OnlyFailsOnDevice(Exception):
    pass


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in named_leaves(value, object_depth=0) if isinstance(leaf, Tensor)]


class PretendDevice(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.places: dict[int, tuple[str, Any]] = {}  # by storage, so that views follow; it is kept alive meanwhile

    def put(self, tensor: Tensor, place: str) -> None:
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            self.places[id(storage)] = place, storage

    def place_of(self, tensor: Tensor) -> str:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return UNKNOWN
        unseen = UNKNOWN if tensor.grad_fn else HOST  # compiled code makes tensors that we do not see being made
        return self.places.get(id(tensor.untyped_storage()), (unseen,))[0]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        inputs = tensors_in((args, kwargs))
        places = [self.place_of(tensor) for tensor in inputs]
        if function == Tensor.device.__get__:
            return PRETEND if places == [DEVICE] else function(*args)
        if name in ("numpy", "__array__") and places == [DEVICE]:
            self.refuse("NumPy is given a tensor that would be on the device. Call .cpu() first.")
        on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if place == HOST and tensor.dim() > 0]
        if DEVICE in places and on_host and name not in MAY_MIX and not (name in INDEXING and places[0] != HOST):
            self.refuse(self.cure_for(on_host[0], name))
        result = function(*args, **kwargs)
        target = self.target_of(name, args, kwargs, places)
        if (
            name in ("to", "cpu", "type_as", "as_tensor")
            and isinstance(result, Tensor)
            and places
            and target != places[0]
        ):
            result = result.clone()  # a move makes a copy
        known = {id(tensor.untyped_storage()) for tensor in inputs if tensor.layout is torch.strided}
        for number, tensor in enumerate(tensors_in(result)):
            if tensor.layout is torch.strided and id(tensor.untyped_storage()) not in known and name != "__get__":
                is_lengths = number == 1 and "pack" in name
                self.put(tensor, HOST if is_lengths else target)
        return result

    def target_of(self, name: str, args: Any, kwargs: Any, places: list[str]) -> str:
        """Where the result would be."""
        named = [kwargs.get("device"), *(args[1:] if name == "to" else [])]
        if devices := [torch.device(each) for each in named if isinstance(each, str | torch.device)]:
            return DEVICE if devices[0] == PRETEND else UNKNOWN  # "cpu" may stand for "cuda if there is one"
        if name == "cpu":
            return HOST
        if name in ("to", "type_as"):
            return places[-1]
        if name.endswith("_as"):
            return places[0]
        return next((place for place in (DEVICE, UNKNOWN) if place in places), HOST)

    def cure_for(self, tensor: Tensor, name: str) -> str:
        if isinstance(tensor, torch.nn.Parameter):
            return f"{name} uses a layer that the model does not own. Keep layers in nn.ModuleList, not a plain list."
        return (
            f"{name} mixes in a tensor of shape {list(tensor.shape)} that would stay on the CPU. Make it with "
            "device=x.device, or as a buffer. If it is the batch's, make the batch a dict, tuple or dataclass."
        )

    def refuse(self, problem: str) -> None:
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_filename != __file__]
        libraries = ("-packages", sysconfig.get_path("stdlib"), "<")
        frame = next((each for each in stack if not any(x in each.f_code.co_filename for x in libraries)), stack[0])
        raise OnlyFailsOnDevice(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}: {problem}")


def moved_tensors(batch: Any) -> list[Tensor]:
    """train.py moves what lists, dicts, dataclasses and graphs hold. Another object must have a `to` of its own."""
    found = tensors_in(batch)
    for _, item in named_leaves(batch, object_depth=0):
        if hasattr(item, "to") and not isinstance(item, Tensor):
            try:
                moved = dict(named_leaves(copy.deepcopy(item).to(torch.device("meta"))))
            except Exception as error:
                raise NotChecked(
                    f"the batch cannot be moved to torch's meta device, to see what moves: {error}"
                ) from None
            found += [leaf for name, leaf in named_leaves(item) if getattr(moved.get(name), "is_meta", False)]
    return found


def on_an_accelerator(lab: Lab) -> str:
    with lab.opened() as tracer:
        model = tracer.model
        for split in sorted(tracer.first_batches.keys() - {"test"}):
            batch, pretend = copy.deepcopy(tracer.first_batches[split]), PretendDevice()
            for tensor in [*moved_tensors(batch), *model.parameters(), *model.buffers()]:
                pretend.put(tensor, DEVICE)
            tracer.context = replace(tracer.context, split=split)
            try:
                with leaving_no_trace(model), torch.set_grad_enabled(split == "train"):
                    if split != "train":
                        model.eval()
                    with pretend:
                        outputs = tracer.call("step", model, batch)
                        if tracer.has("batch_loss"):
                            whole = joined([outputs])
                            for tensor in tensors_in(whole):
                                pretend.put(tensor, DEVICE)
                            tracer.call("batch_loss", whole)
            except OnlyFailsOnDevice as problem:
                raise Failure(f"this would fail on a GPU, at {problem}") from None
    return "on a pretend accelerator, step mixes in no tensor of the CPU"
