"""Log talweg's statistics and diagnostics to TensorBoard, from a plain loop and from the Trainer.

Then look at them with `tensorboard --logdir runs`.
"""

import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import talweg as tw

RECIPE = tw.Recipe(tw.Muon(lr=1e-2), tw.schedules.Cosine(steps=40, warmup=4), tw.Clip(norm=1.0))
TOKENS = (torch.arange(32)[:, None] + torch.arange(16)) % 32  # a model soon learns to count


def log(writer, optimizer):
    stats = optimizer.stats()
    for key in ("lr", "grad_norm", "skipped"):
        writer.add_scalar(f"talweg/{key}", stats[key], stats["step"])
    for name, figures in optimizer.diagnostics().items():
        for figure, value in figures.items():
            writer.add_scalar(f"{figure}/{name}", value, stats["step"])


def plain_loop(folder, steps=40):
    model = tiny_gpt2()
    optimizer = tw.torch.Optimizer(model, RECIPE, diagnostics=True)
    with SummaryWriter(folder) as writer:
        for _ in range(steps):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            log(writer, optimizer)
    return optimizer


class LogDiagnostics(TrainerCallback):
    def __init__(self, writer):
        self.writer = writer

    def on_step_end(self, args, state, control, optimizer, **_):
        if state.is_world_process_zero and state.global_step % state.logging_steps == 0:
            log(self.writer, optimizer.optimizer)  # the one inside Accelerate's wrapper


def with_trainer(folder, steps=40):
    arguments = TrainingArguments(folder, max_steps=steps, logging_steps=1, save_strategy="no")
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    with SummaryWriter(folder) as writer:
        trainer = tw.torch.with_recipe(Trainer, RECIPE, diagnostics=True)(
            tiny_gpt2(), arguments, train_dataset=rows, callbacks=[LogDiagnostics(writer)]
        )
        trainer.train()
    return trainer.talweg_optimizer


def tiny_gpt2():
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


if __name__ == "__main__":
    plain_loop("runs/plain")
    with_trainer("runs/trainer")
