"""A LightningModule that is pruned to 75% as it trains. Run it again to resume."""

from pathlib import Path

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import talweg as tw

RECIPE = tw.Recipe(
    tw.Shampoo(lr=2e-2),
    schedule=tw.schedules.Cosine(steps=60, warmup=4),
    clip=tw.Clip(norm=1.0),
    prune=tw.Prune(tw.schedules.SparsityRamp(final=0.75, begin=10, end=40), every=5),
)


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(64, 32)
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.hidden(images).relu())

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return tw.torch.lightning_optimizer(self, RECIPE)


def train(folder, epochs=4):
    """Train up to `epochs`, and save a checkpoint. Return the model and optimiser."""
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    loader = DataLoader(TensorDataset(images.float() / 16, labels), batch_size=128)
    model, checkpoint = Digits(), Path(folder, "last.ckpt")
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)
    return model, trainer.optimizers[0]


if __name__ == "__main__":
    _, optimizer = train("checkpoints/lightning")
    print(optimizer.explain())
