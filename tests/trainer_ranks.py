"""What each of two ranks does in the tests of trainers. test_trainer_recipes.py launches it."""

import gc
import os
from unittest import mock

import lightning
import pytest
import ranks
import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from trainer_helpers import TOKENS, plain_loop, rows, tiny_gpt2
from transformers import Trainer, TrainingArguments

import talweg as tw

STEPS = 4
BATCHES = TOKENS[: 4 * STEPS].split(4)
RECIPE = tw.Recipe(
    tw.Muon(lr=2e-2, weight_decay=0.1), tw.schedules.Cosine(STEPS + 1), tw.Clip(norm=1.5)
)
OPTIONS = {"fused": False}  # the kernels have their own tests, and take time to compile
SETUP = AcceleratorState.__init__


def network():
    """Frozen positions stand for the base model of a LoRA run."""
    model = tiny_gpt2(dropout=0.0).double()
    model.transformer.wpe.requires_grad_(False)
    return model


def weights(model):
    whole = (x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters())
    return [x.detach() for x in whole]


def assert_equals_one_process(model):
    """The loss is computed in float32, whatever the model's type."""
    alone = network()
    plain_loop(alone, tw.torch.Optimizer(alone, RECIPE, **OPTIONS), BATCHES)
    torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=1e-5)


def assert_same_weights(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)


def assert_divided(optimizer, model):
    """Each hidden matrix has its momentum on one rank, and the ranks have as many each."""
    hidden = [x for name, x in model.named_parameters() if ".c_" in name and x.ndim == 2]
    held = torch.tensor([len(optimizer.state[x].keys() - {"step"}) for x in hidden])
    assert held.sum() == len(hidden) // 2
    dist.all_reduce(held)
    assert held.tolist() == [1] * 8


def with_fsdp_on_the_cpu(state, *args, fsdp_plugin=None, **kwargs):
    """Accelerate passes over its FSDP plugin on a CPU. On a GPU it sets these fields."""
    SETUP(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


def hugging_face(folder, resume=None, **arguments):
    arguments = {"save_steps": 2, "max_steps": STEPS, "disable_tqdm": True} | arguments
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        **arguments,
    )
    data = {"train_dataset": rows(TOKENS[: 4 * STEPS]), "eval_dataset": rows(TOKENS[:4])}
    with mock.patch.object(AcceleratorState, "__init__", with_fsdp_on_the_cpu):
        trainer = tw.torch.with_recipe(Trainer, RECIPE, **OPTIONS)(network(), arguments, **data)
    trainer.train(resume and str(folder / resume))
    dist.barrier()
    return trainer


def check_hugging_face(folder, **arguments):
    whole = hugging_face(folder, **arguments)
    assert isinstance(whole.model.lm_head.weight, DTensor) == ("fsdp" in arguments)
    assert_divided(whole.talweg_optimizer, whole.model)
    assert_equals_one_process(whole.model)
    resumed = hugging_face(folder, "checkpoint-2", **arguments)
    assert_divided(resumed.talweg_optimizer, resumed.model)
    assert_same_weights(resumed.model, whole.model)


def check_every_kind_of_checkpoint(folder):
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    kinds = {
        "epoch": {"save_strategy": "epoch"},
        "end": {"save_steps": 100},
        "best": {"save_strategy": "best", "load_best_model_at_end": True, **best},
        "model": {"save_only_model": True},
    }
    for name, arguments in kinds.items():
        hugging_face(folder / name, max_steps=2, **arguments)
        checkpoints = list((folder / name).glob("checkpoint-*"))
        assert checkpoints
        for file in (checkpoint / "optimizer.pt" for checkpoint in checkpoints):
            assert file.exists() == (name != "model")
            if file.exists():
                assert all(len(table) > 1 for table in torch.load(file)["state"].values())


def check_checkpoints_on_a_signal_keep_the_state_whole(folder):
    with pytest.warns(UserWarning, match="not divided among the ranks: under enable_jit"):
        trainer = hugging_face(folder, max_steps=1, enable_jit_checkpoint=True)
    assert all(len(table) > 1 for table in trainer.talweg_optimizer.state.values())


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt2 = network()

    def configure_model(self):
        if self.device_mesh is not None:
            for part in (*self.gpt2.transformer.h, self.gpt2):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.gpt2(batch, labels=batch).loss

    def configure_optimizers(self):
        return tw.torch.lightning_optimizer(self, RECIPE, **OPTIONS)

    def train_dataloader(self):
        """An epoch is two steps, and the next goes on through the same data."""
        batches = BATCHES[2 * self.current_epoch :][:2]
        return DataLoader([x.chunk(2)[self.global_rank] for x in batches], batch_size=None)


def fit(folder, strategy, resume=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy(),
        plugins=[TorchElasticEnvironment()],
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        max_epochs=STEPS // 2,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Language()
    trainer.fit(module, ckpt_path=resume and folder / resume)
    assert isinstance(module.gpt2.lm_head.weight, DTensor) == (strategy is not DDPStrategy)
    assert_divided(trainer.optimizers[0], module)
    return module


def check_lightning(folder, strategy):
    whole = fit(folder, strategy)
    assert_equals_one_process(whole)
    assert_same_weights(fit(folder, strategy, "epoch=0.ckpt"), whole)


def check_all(folder):
    # What torchrun would set. The ranks meet through a file, so nothing listens at this address.
    rank = str(dist.get_rank())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    gc.freeze()  # Accelerate asks for a full collection again and again
    check_hugging_face(folder / "ddp")
    check_every_kind_of_checkpoint(folder)
    check_checkpoints_on_a_signal_keep_the_state_whole(folder / "signal")
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        check_hugging_face(folder / kind, fsdp=True, fsdp_config={"state_dict_type": kind})
    with pytest.raises(ValueError, match="cannot serve FSDP1"):
        hugging_face(folder, fsdp=True, fsdp_config={"version": 1, "sync_module_states": False})
    check_lightning(folder / "lightning", DDPStrategy)
    check_lightning(folder / "shards", lambda: ModelParallelStrategy(2, 1))


if __name__ == "__main__":
    ranks.serve(check_all)
