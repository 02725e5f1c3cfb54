"""A loop under Accelerate, with gradient accumulation. Run it again to resume."""

from pathlib import Path

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import talweg as tw

# The recipe counts the steps that are applied, so its schedule needs no scheduler object.
RECIPE = tw.Recipe(
    tw.SOAP(lr=3e-2), schedule=tw.schedules.Cosine(steps=32, warmup=2), clip=tw.Clip(norm=1.0)
)


def train(folder, epochs=4):
    """Train up to `epochs`, with a checkpoint after each. Return the model and optimiser."""
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    loader = DataLoader(TensorDataset(images.float() / 16, labels), batch_size=128)
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 10))
    optimizer = tw.torch.Optimizer(model, RECIPE)

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    done = len(list(Path(folder).glob("epoch-*")))
    if done:
        accelerator.load_state(Path(folder, f"epoch-{done}"))
    for epoch in range(done + 1, epochs + 1):
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
        accelerator.save_state(Path(folder, f"epoch-{epoch}"))
    return model, optimizer


if __name__ == "__main__":
    train("checkpoints/accelerate")
