"""Changes the folder that test_harmless.py makes through libraries, most of which open their files in C++ or Rust."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import safetensors.torch
import tokenizers
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

values = torch.arange(5.0)
for path in ("runs/last.pt", Path("runs/new.pt"), "runs/modèle.pt"):
    torch.save(values, path)
    assert torch.load(path).equal(values) and torch.load(path, mmap=True).equal(values)
torch.save(values, f="runs/best.pt", _use_new_zipfile_serialization=False)
assert torch.load("runs/best.pt", weights_only=False).equal(values)
torch.from_file("log.txt", shared=True, size=3, dtype=torch.uint8).fill_(ord("x"))
assert Path("log.txt").read_text() == "xxx"
if hasattr(torch.jit, "save"):
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), values), "runs/best.pt")
    assert torch.jit.load("runs/best.pt")(values - 1).tolist() == [0, 0, 1, 2, 3]

safetensors.torch.save_file({"w": values}, "runs/best.pt")
assert safetensors.torch.load_file("runs/best.pt")["w"].equal(values)
tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("runs/tokenizer.json")
assert tokenizers.Tokenizer.from_file("runs/tokenizer.json").get_vocab() == {"a": 0}

np.save("runs/scores", np.ones(3))
np.load("runs/scores.npy", mmap_mode="r+")[0] = 4
assert np.load("runs/scores.npy").tolist() == [4, 1, 1]
np.arange(3.0).tofile("log.txt")
assert np.fromfile("log.txt").tolist() == [0, 1, 2]
assert pyarrow.memory_map("log.txt").size() == 24
assert isinstance(pyarrow.OSFile("log.txt"), pyarrow.OSFile)
np.savetxt("log.txt", [7, 8])
assert np.loadtxt("log.txt").tolist() == [7, 8]
pd.DataFrame({"loss": [2]}).to_parquet("runs/last.pt")
assert pd.read_parquet("runs/last.pt").loss.tolist() == [2]

with SummaryWriter("runs/board") as writer:
    writer.add_scalar("loss", 0.5)
assert EventAccumulator("runs/board").Reload().Scalars("loss")[0].value == 0.5

dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/runs/store", rank=0, world_size=1)
dist.barrier()
torch.multiprocessing.set_sharing_strategy("file_system")
assert torch.cat(list(torch.utils.data.DataLoader(values, batch_size=5, num_workers=1))).equal(values)
