"""accelerate launch --multi_gpu --num_processes 2 --mixed_precision fp16 with_accelerate.py

A right script for Accelerate.
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()
assert accelerator.device.type == "cuda" and accelerator.num_processes == 2
set_seed(3)
data = TensorDataset(torch.randn(40, 5), torch.randn(40, 1))
model = torch.nn.Linear(5, 1)
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=5, shuffle=True))
for _ in range(2):
    for x, y in loader:
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert not accelerator.optimizer_step_was_skipped
        optimizer.zero_grad()
    accelerator.print(accelerator.gather_for_metrics(loss.detach()).mean().item())
    accelerator.wait_for_everyone()
accelerator.end_training()
