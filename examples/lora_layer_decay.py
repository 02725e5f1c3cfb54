"""Fine-tune DistilGPT2 with LoRA, at a rate that falls by a fifth from each layer to the one below.

The frozen weights have no state, but they count as layers. The final norm is the last of them, so
the top block's adapters have 0.8 of the rate, the next block's 0.64, and so on.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import talweg as tw

MODEL = "distilbert/distilgpt2"


def fine_tune(model, tokens, folder, steps):
    """Add adapters to the model and train them on rows of tokens. Return the Trainer."""
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(model, lora)
    recipe = tw.Recipe(tw.AdamW(lr=2e-3), tw.schedules.Cosine(steps), layer_decay=0.8)
    arguments = TrainingArguments(
        output_dir=folder, max_steps=steps, per_device_train_batch_size=4, logging_steps=1
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = tw.torch.with_recipe(Trainer, recipe)(model, arguments, train_dataset=rows)
    trainer.train()
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--folder", default="checkpoints/lora")
    options = parser.parse_args()

    text = "\n".join(topics.values())  # Python's language reference
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    fine_tune(model, tokens.unfold(0, 64, 64), options.folder, options.steps)
