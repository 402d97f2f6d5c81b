"""python lightning_without_its_sampler.py"""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        table = TensorDataset(torch.randn(48, 4), torch.randn(48, 1))
        return DataLoader(table, batch_size=8, shuffle=True)  # FAIL: same batches


if __name__ == "__main__":
    L.seed_everything(7)
    trainer = L.Trainer(accelerator="gpu", devices=2, max_epochs=3, use_distributed_sampler=False, logger=False)
    trainer.fit(Regressor())
