"""Train each example on a public data set, with its generated settings and two CPU ranks, and report its accuracy."""

from __future__ import annotations

import argparse
import json
import time
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
import torch._dynamo  # imported once, before the ranks are forked
from harness import EXAMPLES, ROOT, launch_or_fail, new_folder, print_row, run_ours, use_one_thread
from scipy import sparse
from torch_geometric.data import HeteroData


def sparse_rows(path: Path) -> torch.Tensor:
    return torch.from_numpy(sparse.load_npz(path).toarray()).float()


def acm_graph(folder: Path) -> Path:
    """HeCo's ACM graph, with 20 labels a class, as the file that the hetero_node task reads."""
    graph = HeteroData()
    graph["paper"].x, graph["author"].x = sparse_rows(folder / "p_feat.npz"), sparse_rows(folder / "a_feat.npz")
    graph["paper"].y = torch.from_numpy(np.load(folder / "labels.npy")).long()
    for kind, file in (("author", "pa.txt"), ("subject", "ps.txt")):
        graph["paper", "has", kind].edge_index = torch.from_numpy(np.loadtxt(folder / file, dtype=np.int64).T.copy())
    graph["subject"].num_nodes = 1 + int(graph["paper", "has", "subject"].edge_index[1].max())
    for split in ("train", "val", "test"):
        chosen = torch.from_numpy(np.load(folder / f"{split}_20.npy"))
        graph["paper"][f"{split}_mask"] = torch.isin(torch.arange(len(graph["paper"].y)), chosen)
    path = new_folder() / "acm.pt"
    torch.save(graph, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.py.")
    parser.add_argument("--sets", nargs="+", default=["Mutagenicity", "ACM", "digits"])
    parser.add_argument("--folder", type=Path, default=ROOT.parent / "shared" / "data", help="holds the data sets")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--split", default="test", help="val shows the chosen weights' validation score, for tuning")
    arguments, more = parser.parse_known_args()
    use_one_thread()
    print_row("Data", "Accuracy", "Runs", "Longest run", head=True)
    for name in arguments.sets:
        folder = arguments.folder.absolute() / name
        if name == "ACM":
            task, flags = "hetero_node", ["--data", acm_graph(folder), "--seed"]
        elif name == "digits":
            task, flags = (
                "tensor",
                ["--data", folder / "optdigits.tra", "--test-data", folder / "optdigits.tes", "--seed"],
            )
        else:
            task, flags = "hetero_graph", ["--data", folder, "--fold"]
        common = ["--task", EXAMPLES / f"{task}.py", "--config", EXAMPLES / f"{task}.yaml", "--device", "cpu", *more]
        scores, seconds = [], []
        for number in range(arguments.runs):
            start = time.monotonic()
            log = (
                launch_or_fail(partial(run_ours, *common, "--out-dir", "run", *flags, number)) / "run" / "metrics.jsonl"
            )
            *rows, test = map(json.loads, log.read_text().splitlines())
            best = next(row for row in rows if row["step"] == test["step"]) | test
            scores.append(best[f"{arguments.split}/accuracy"])
            seconds.append(time.monotonic() - start)
        summary = f"{mean(scores):.3f} ± {stdev(scores):.3f}"
        print_row(name, summary, " ".join(f"{score:.3f}" for score in scores), f"{max(seconds):.0f} s")


if __name__ == "__main__":
    main()
