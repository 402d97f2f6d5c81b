"""Before: a Lightning module, with gradient accumulation and a scheduler that steps with the optimizer."""

from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_mae", nn.functional.l1_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.01)
        total_steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


x = torch.randn(247, 4, generator=torch.Generator().manual_seed(0))
y = x[:, :1] * x[:, 1:2]
train_set, val_set = TensorDataset(x[:200], y[:200]), TensorDataset(x[200:], y[200:])

module = Regressor()
torch.save(module.net.state_dict(), "start.pt")
trainer = L.Trainer(accelerator="cpu", max_epochs=4, accumulate_grad_batches=2, gradient_clip_val=0.5)
trainer.fit(module, DataLoader(train_set, batch_size=20), DataLoader(val_set, batch_size=20))
print(f"mae {trainer.callback_metrics['val_mae']:.6f}")
torch.save(module.net.state_dict(), "weights.pt")
