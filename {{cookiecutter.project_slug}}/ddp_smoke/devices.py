"""Find, on the CPU, what would fail only on an accelerator, by following which tensors would be there.

Those of the model and the batch would, and they report the device cpu:0, so that `device=x.device` shows too.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddp_extras.gathering import JoinedOutputs, as_one_process, tensors_in
from ddp_extras.workers import leaves
from ddp_smoke import Failure
from ddp_smoke.launching import Lab
from ddp_smoke.tensors import attributes_of, copied, leaving_no_trace, task_line
from train import copy_to

PRETEND = torch.device("cpu", 0)
DEVICE, HOST, UNKNOWN = "device", "host", "unknown"
MAY_MIX = {  # these take tensors from the host beside those on a device
    *("to", "type_as", "copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "tensor", "as_tensor"),
    *("tensor_split", "ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh"),
    *("rnn_relu", "__set__", "_has_compatible_shallow_copy_type"),
}
INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")  # a device tensor takes indices from the host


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
            raise Failure("NumPy is given a tensor that would be on the GPU. Call .cpu() first.", task_line())
        on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if place == HOST and tensor.dim() > 0]
        if DEVICE in places and on_host and name not in MAY_MIX and not (name in INDEXING and places[0] != HOST):
            raise Failure(self.fix_for(on_host[0], name), task_line())
        result = function(*args, **kwargs)
        target = self.target_of(name, args, kwargs, places)
        is_move = name in ("to", "cpu", "type_as", "as_tensor") and places and target != places[0]
        if is_move and isinstance(result, Tensor):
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

    def fix_for(self, tensor: Tensor, name: str) -> str:
        if isinstance(tensor, torch.nn.Parameter):
            return f"{name} uses a layer that the model does not own. Keep layers in nn.ModuleList, not a plain list."
        return (
            f"{name} mixes in a tensor of shape {list(tensor.shape)} that would stay on the CPU. Make it with "
            "device=x.device, or as a buffer. If it is the batch's, make the batch a dict, tuple or dataclass."
        )


def moved_tensors(batch: Any) -> list[Tensor]:
    pairs = zip(leaves(batch), leaves(copy_to(torch.device("meta"), copied(batch))), strict=True)
    return [own for own, moved in pairs if getattr(moved, "is_meta", False)]


def on_an_accelerator(lab: Lab) -> str:
    with lab.opened() as tracer:
        model, task = tracer.model, tracer.task
        for split in sorted(name for name in tracer.first_batches if not name.startswith("test")):
            batch, samples = tracer.first_batches[split]
            batch, pretend = copied(batch), PretendDevice()
            context = replace(tracer.context, split=split, samples=samples)
            with leaving_no_trace(model), torch.set_grad_enabled(split == "train"):
                for cached in set(tensors_in(attributes_of(model))) - tracer.unmoved:
                    pretend.put(cached, UNKNOWN)
                for tensor in [*moved_tensors(batch), *model.parameters(), *model.buffers()]:
                    pretend.put(tensor, DEVICE)
                if split != "train":
                    model.eval()
                with pretend:
                    outputs = task.step(model, batch, context=context)
                whole = JoinedOutputs([outputs])
                for tensor in tensors_in(whole):
                    pretend.put(tensor, DEVICE)
                with pretend, as_one_process(), torch.no_grad():
                    if task.batch_loss:
                        task.batch_loss(whole, context=context)
                    if task.after_step and split == "train":
                        task.after_step(model, whole, context)
    return "on a pretend accelerator, step mixes in no tensor of the CPU"
