"""torchrun --nproc_per_node=2 right_accelerate.py"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset, random_split

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(3)
train, val = random_split(TensorDataset(torch.randn(85, 4), torch.randn(85, 1)), [64, 21])
model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
model, optimizer, train, val = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), DataLoader(train, 8, shuffle=True), DataLoader(val, 8)
)
for _ in range(3):
    model.train()
    for x, y in train:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        errors = [accelerator.gather_for_metrics(model(x) - y) for x, y in val]
    accelerator.print(torch.cat(errors).abs().mean())
