"""python lightning_one_seed.py"""

import lightning as L
import torch
from torch.utils.data import DataLoader


class Flipped:
    def __init__(self):
        self.rows = torch.randn(64, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].flip(0) if torch.rand(()) < 0.5 else self.rows[index]


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Linear(2, 4))

    def training_step(self, rows):
        return (self.net(rows) - rows).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


L.seed_everything(42)
loader = DataLoader(Flipped(), batch_size=8, shuffle=True)  # FAIL: same random numbers
L.Trainer(accelerator="gpu", devices=2, max_epochs=2, logger=False).fit(Autoencoder(), loader)
