"""python right_lightning_gan.py"""

import lightning as L
import torch
from torch.nn.functional import softplus
from torch.utils.data import DataLoader


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)

    def training_step(self, real):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(len(real), 2, device=self.device))
        with self.toggled_optimizer(for_generator):
            for_generator.zero_grad()
            self.manual_backward(softplus(-self.critic(fake)).mean())
            for_generator.step()
        with self.toggled_optimizer(for_critic):
            for_critic.zero_grad()
            self.manual_backward((softplus(self.critic(fake.detach())) + softplus(-self.critic(real))).mean())
            for_critic.step()

    def validation_step(self, real):
        self.log("score", self.critic(real).mean(), sync_dist=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]


if __name__ == "__main__":
    L.seed_everything(1)
    strategy = "ddp_find_unused_parameters_true"
    trainer = L.Trainer(accelerator="gpu", devices=2, strategy=strategy, max_epochs=3, logger=False)
    trainer.fit(GAN(), DataLoader(torch.randn(48, 4), 8, shuffle=True), DataLoader(torch.randn(16, 4), 8))
