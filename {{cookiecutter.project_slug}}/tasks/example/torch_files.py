"""A file of torch.save, read as data: no code in it can run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import BaseStorage, EdgeStorage, GlobalStorage, NodeStorage

GRAPH_CLASSES = [Data, HeteroData, BaseStorage, GlobalStorage, NodeStorage, EdgeStorage, DataEdgeAttr, DataTensorAttr]


class Inert:
    """Stands in for every other class or function that the file names, and only keeps what it is given."""

    origin = ""  # the name that it stands in for

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_as_data(path: Path) -> Any:
    others: list[str] = []
    try:
        with torch.serialization.safe_globals([*GRAPH_CLASSES, range]):
            others = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            stand_ins: Any = [(type("Inert", (Inert,), {"origin": name}), name) for name in others]
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = f"It also holds {', '.join(others)}" if others else f"It is no such file ({error!s:.100})"
        raise SystemExit(
            f"{path} must be a saved list of HeteroData or Data, from torch.save(graphs, path), "
            f"that holds only tensors, arrays, numbers and text. {cause}."
        ) from None


def from_numpy(value: Any) -> Any:
    """What stands in for a NumPy array or number becomes a tensor, or plain values. Anything else stays."""
    origin = value.origin if isinstance(value, Inert) else ""
    if origin.endswith("multiarray.scalar"):
        return array_from(*value.arguments).item()
    if origin.endswith("multiarray._reconstruct"):
        _, shape, dtype, is_fortran, content = value.state
        if isinstance(content, list):  # an array of objects, such as texts
            return from_numpy(content)
        value = array_from(dtype, content).reshape(shape, order="F" if is_fortran else "C")
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = value.ndim > 0 and value.dtype.kind in "biuf"
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="))) if is_numeric else value.tolist()
    return list(map(from_numpy, value)) if isinstance(value, list) else value


def array_from(dtype: Inert, content: Any) -> np.ndarray:
    byte_order, kind = dtype.state[1], dtype.arguments[0]
    has_values = isinstance(content, bytes)  # the call that makes no bytes has a stand-in too
    return np.frombuffer(content if has_values else b"", byte_order + kind)
