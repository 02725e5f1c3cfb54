"""Fine-tune DistilGPT2 with Hugging Face's Trainer. Run it again to resume.

The same code runs under torchrun, with DDP or with `fsdp=True` among the arguments.

Muon takes the hidden Conv1D weights, which are stored transposed. The embedding is tied to the
head, so it has one state, and it goes to AdamW with the biases and norms.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import talweg as tw

MODEL = "distilbert/distilgpt2"


def fine_tune(model, tokens, rule, folder, steps):
    """Train on rows of tokens, and return the Trainer."""
    schedule = tw.schedules.Cosine(steps, warmup=steps // 10)
    recipe = tw.Recipe(rule, schedule, tw.Clip(norm=1.0))
    arguments = TrainingArguments(
        output_dir=folder,
        max_steps=steps,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_steps=max(steps // 2, 1),
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = tw.torch.with_recipe(Trainer, recipe)(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--folder", default="checkpoints/distilgpt2")
    options = parser.parse_args()

    text = "\n".join(topics.values())  # Python's language reference
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    fine_tune(model, tokens.unfold(0, 64, 64), tw.Muon(lr=2e-4), options.folder, options.steps)
