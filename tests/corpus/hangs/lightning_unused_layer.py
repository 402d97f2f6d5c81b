"""python lightning_unused_layer.py

A layer that forward never calls, in Lightning.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(4, 1), nn.Linear(4, 4)

    def training_step(self, batch, _):
        return F.mse_loss(self.used(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


L.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(4000, 4), torch.randn(4000, 1)), batch_size=8)
trainer = L.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=100, logger=False)
trainer.fit(Regressor(), loader)  # FAIL: spare.weight, spare.bias
