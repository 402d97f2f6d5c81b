"""Fine-tune a pretrained encoder on real texts of uneven length, on two gloo ranks, beside DDP, Accelerate and Trainer.

The texts are docstrings in Python's standard library, and the label is their module's first letter.
Each system trains one epoch, and its time runs from its first forward pass to its last optimizer step.
"""

from __future__ import annotations

import argparse
import ast
import os
import random
import sysconfig
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import transformers
from harness import in_turns, new_folder, print_row, ratio_to_fastest, run_ours, step_times, use_one_thread
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

MODEL, MOST_TOKENS, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 256, 64
STEPS = int(os.environ.get("STEPS", "50"))  # of the epoch. group_by_length needs many, to have texts to choose from.
STARTED = new_folder() / "started"
TASK = """
from texts import build_model, collate, texts
load_data = lambda options: {"train": texts()}
sample_sizes = lambda data, split: [len(text["input_ids"]) for text in data[split]]
build_collate = lambda options, data, split: collate
step = lambda model, batch: {"loss": model(**batch).loss, "count": len(batch["labels"])}
"""


@cache
def texts() -> Any:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        definitions = (
            n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.FunctionDef | ast.ClassDef)
        )
        found += [(text, ord(path.name[0]) - ord("a")) for node in definitions if (text := ast.get_docstring(node))]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    encode = partial(tokenizer, truncation=True, max_length=MOST_TOKENS)
    chosen = random.Random(0).sample(found, BATCH * STEPS)
    return [{"input_ids": encode(text).input_ids, "labels": label} for text, label in chosen]


def collate(samples: list[Any]) -> dict[str, Tensor]:
    """Each batch is padded to its own longest text."""
    ids = pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], batch_first=True)
    labels = torch.tensor([sample["labels"] for sample in samples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def build_model(options: Any = None, spec: Any = None) -> nn.Module:
    def note_start(*_: Any) -> None:
        hook.remove()
        if os.environ["RANK"] == "0":
            STARTED.write_text(str(time.time()))

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=26).train()
    hook = model.register_forward_pre_hook(note_start)
    return model


def plain_epoch(model: Any, optimizer: Any, loader: Any, backward: Callable[[Tensor], None]) -> None:
    for batch in loader:
        optimizer.zero_grad()
        backward(model(**batch).loss)
        optimizer.step()
    dist.barrier()


def tuned_ddp() -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(build_model(), gradient_as_bucket_view=True)
    loader = DataLoader(texts(), BATCH // 2, sampler=DistributedSampler(texts()), collate_fn=collate)
    plain_epoch(model, torch.optim.AdamW(model.parameters(), 5e-5, fused=True), loader, Tensor.backward)


def with_accelerate() -> None:
    tuning = accelerate.DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator, model = accelerate.Accelerator(cpu=True, kwargs_handlers=[tuning]), build_model()
    loader = DataLoader(texts(), BATCH // 2, shuffle=True, collate_fn=collate)
    prepared = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 5e-5, fused=True), loader)
    plain_epoch(prepared[0], prepared[1], prepared[2], accelerator.backward)


def with_trainer(sampling: str) -> None:
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH // 2,
        num_train_epochs=1,
        train_sampling_strategy=sampling,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
    )
    transformers.Trainer(build_model(), arguments, collate, texts()).train()


def step_seconds(train: Callable[[], None]) -> float:
    times = step_times(train)
    assert len(times) == STEPS, f"{len(times)} steps"
    return (times[-1] - float(STARTED.read_text())) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="the systems to run, train.py among them")
    arguments = parser.parse_args()
    use_one_thread()
    transformers.AutoModel.from_pretrained(MODEL)  # downloaded and imported once, before the ranks are forked
    lengths = [len(text["input_ids"]) for text in texts()]
    print(
        f"Tokens a text: median {median(lengths):.0f}, mean {mean(lengths):.0f}, most {max(lengths)}; seconds a step\n"
    )
    (task := new_folder() / "text_task.py").write_text(TASK)
    systems: dict[str, Callable[[], None]] = {
        "Tuned DDP": tuned_ddp,
        "Accelerate": with_accelerate,
        "Trainer": partial(with_trainer, "random"),
        "group_by_length": partial(with_trainer, "group_by_length"),
        "train.py": partial(
            run_ours, "--task", task, "--batch-size", BATCH, "--epochs", 1, "--lr", 5e-5, "--device", "cpu"
        ),
    }
    chosen = arguments.only or systems
    times = in_turns({label: partial(step_seconds, systems[label]) for label in chosen}, arguments.rounds)
    ours, grouped = times["train.py"], [times[label] for label in times if label == "group_by_length"]
    same_batches = [times[label] for label in times if label not in ("train.py", "group_by_length")]
    print_row(*times, "Against the fastest of the first three", "Against group_by_length", head=True)
    medians = [f"{median(values):.3g}" for values in times.values()]
    print_row(*medians, ratio_to_fastest(ours, *same_batches), ratio_to_fastest(ours, *grouped))


if __name__ == "__main__":
    import texts as module  # the task imports this file by that name, and must find the same texts

    module.main()
