"""python with_lightning.py

A right script for Lightning, with mixed precision and SyncBatchNorm.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.log("acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def loader(n, **more):
    return DataLoader(TensorDataset(torch.randn(n, 6), torch.randint(3, (n,))), batch_size=4, **more)


if __name__ == "__main__":
    L.seed_everything(1)
    trainer = L.Trainer(
        accelerator="gpu", devices=3, strategy="ddp", precision="16-mixed", sync_batchnorm=True, max_epochs=2
    )
    trainer.fit(Classifier(), loader(48, shuffle=True, pin_memory=True), loader(12))
