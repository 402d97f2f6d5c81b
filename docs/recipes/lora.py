"""LoRA on a causal language model, with perplexity, sample generations, and an adapter for from_pretrained.

python train.py --task lora.py --text my.txt --save-trained-only --batch-size 16 --epochs 1 --lr 1e-3
python lora.py runs/NAME adapter     writes the best adapter, for PeftModel.from_pretrained(base, "adapter")
"""

import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100


@dataclass
class Options:
    text: Path  # one sample a line; every tenth validates
    model: str = "distilbert/distilgpt2"  # a name on the hub, or a folder
    lora_rank: int = 8
    max_tokens: int = 128
    prompt: str = "The"


@cache
def tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name)


def load_data(options: Options) -> dict[str, list[Tensor]]:
    encode = partial(tokenizer(options.model), truncation=True, max_length=options.max_tokens, return_tensors="pt")
    lines = [
        encode(line).input_ids[0] for line in options.text.read_text(encoding="utf-8").splitlines() if line.strip()
    ]
    return {"train": [line for number, line in enumerate(lines) if number % 10], "val": lines[::10]}


def sample_sizes(data: dict[str, list[Tensor]], split: str) -> list[int]:
    return [len(line) for line in data[split]]  # so that little padding is computed


def collate(lines: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(lines, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED).long(), "labels": labels}


def build_collate(options: Options, data: Any, split: str) -> Any:
    return collate


def build_model(options: Options, spec: Any) -> nn.Module:
    base = AutoModelForCausalLM.from_pretrained(options.model).train()  # or its frozen parts would have no dropout
    return get_peft_model(base, LoraConfig(r=options.lora_rank, task_type="CAUSAL_LM"))


def step(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    # The model's loss is a mean over the tokens that it predicts, so say how many those are.
    return {"loss": model(**batch).loss, "count": (batch["labels"][:, 1:] != IGNORED).sum()}


def metrics(outputs: dict[str, Tensor], context: Any) -> dict[str, Any]:
    loss = (outputs["loss"] * outputs["count"]).nansum() / outputs["count"].sum()
    words = tokenizer(context.options.model)
    prompt = words(context.options.prompt, return_tensors="pt").to(context.model.device)
    tokens = context.model.generate(**prompt, max_new_tokens=12, do_sample=False, pad_token_id=0)
    return {"perplexity": loss.exp(), "sample": words.decode(tokens[0])}


if __name__ == "__main__":
    import predict

    trained: Any = predict.load(sys.argv[1], task=__file__)[0]
    trained.save_pretrained(sys.argv[2])
