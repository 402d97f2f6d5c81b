"""torchrun --nproc_per_node=2 right_trainer.py"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (48, 6))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    eval_strategy="epoch",
    report_to=[],
)
Trainer(model, arguments, train_dataset=rows[:40], eval_dataset=rows[40:]).train()
