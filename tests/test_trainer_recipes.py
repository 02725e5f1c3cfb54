"""`with_recipe` and `lightning_optimizer`. The checks on two ranks are in trainer_ranks.py."""

import dataclasses
import warnings

import pytest
import ranks
import torch
from trainer_helpers import TOKENS, logged, plain_loop, rows, tiny_gpt2

import talweg as tw

STEPS = 4
BATCHES = TOKENS[: 4 * STEPS].split(4)
RULE = tw.SGD(lr=0.1)
COSINE = tw.schedules.Cosine(STEPS)


def test_two_ranks_divide_the_work_equal_one_process_and_resume(tmp_path):
    ranks.launch("trainer_ranks.py", "check_all", 2, tmp_path)


@pytest.fixture
def transformers():
    import transformers

    return transformers


@pytest.fixture
def arguments(transformers, tmp_path):
    def make(kind=transformers.TrainingArguments, **changes):
        settings = {"max_steps": STEPS, "logging_steps": 1, "per_device_train_batch_size": 4}
        settings |= {"train_sampling_strategy": "sequential", "use_cpu": True}
        return kind(tmp_path, **settings | changes)

    return make


@pytest.fixture
def fit(transformers, arguments):
    def run(recipe, **changes):
        kind = tw.torch.with_recipe(transformers.Trainer, recipe)
        trainer = kind(tiny_gpt2(dropout=0.0), arguments(**changes), train_dataset=rows(TOKENS))
        trainer.train()
        return trainer

    return run


def by_torch(rates, max_norm):
    model = tiny_gpt2(dropout=0.0)
    optimizer = torch.optim.SGD(model.parameters())

    def before_step(step):
        optimizer.param_groups[0]["lr"] = rates[step]
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm) > max_norm

    return plain_loop(model, optimizer, BATCHES, before_step).state_dict()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("recipe", "rates", "max_norm"),
    [
        (tw.Recipe(RULE), [0.1, 0.075, 0.05, 0.025], 1.0),
        (tw.Recipe(RULE, COSINE, tw.Clip(1.1)), [0.1, 0.08535534, 0.05, 0.01464466], 1.1),
        (tw.Recipe(tw.SGD(lr=COSINE * 0.1)), [0.1, 0.08535534, 0.05, 0.01464466], 1.0),
    ],
    ids=["the trainer's", "the recipe's", "the rule's"],
)
def test_one_schedule_and_one_clip_apply_and_the_rate_is_logged(fit, recipe, rates, max_norm):
    trainer = fit(recipe)
    assert logged(trainer, "learning_rate") == pytest.approx(rates)
    torch.testing.assert_close(trainer.model.state_dict(), by_torch(rates, max_norm))
    assert trainer.args.max_grad_norm == 1.0


def test_arguments_that_the_recipe_replaces_warn_and_change_nothing(fit):
    recipe = tw.Recipe(RULE, COSINE, tw.Clip(1.1))
    asked = {"learning_rate": 0.5, "weight_decay": 0.3, "adam_beta2": 0.9, "adam_epsilon": 1e-3}
    asked |= {"optim": "adafactor", "lr_scheduler_type": "polynomial", "warmup_steps": 2}
    asked |= {"max_grad_norm": 0.01}
    with pytest.warns(UserWarning, match="training arguments are ignored") as caught:
        trainer = fit(recipe, **asked)
    (message,) = (str(x.message) for x in caught if "ignored" in str(x.message))
    assert all(f"{name}={value!r} (" in message for name, value in asked.items())
    assert "(SGD has lr=0.1)" in message
    with warnings.catch_warnings(action="error", category=UserWarning):
        agreeing = fit(recipe, learning_rate=0.1, lr_scheduler_type="constant", max_grad_norm=0)
    torch.testing.assert_close(trainer.model.state_dict(), agreeing.model.state_dict())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_subclass_gets_the_options_and_an_optimiser_for_each_model(transformers, arguments):
    @dataclasses.dataclass
    class Arguments(transformers.Seq2SeqTrainingArguments):
        learning_rate: float = 2e-5  # a default of its own, which no one has asked for

    options = {"roles": {"*h.0.mlp.c_fc.weight": "head"}, "layouts": {"*h.1.mlp.c_fc.w*": "oi"}}
    once = tw.torch.with_recipe(transformers.Seq2SeqTrainer, RULE)
    trainer = tw.torch.with_recipe(once, tw.Muon(), fused=False, **options)(
        model_init=lambda: tiny_gpt2(),
        args=arguments(Arguments, max_steps=1, save_strategy="no"),
        train_dataset=rows(TOKENS),
    )
    assert isinstance(trainer, transformers.Seq2SeqTrainer)
    for _ in range(2):
        trainer.train()
        assert trainer.talweg_optimizer.state[trainer.model.lm_head.weight]["step"] == 1
    found = {
        row.name.removeprefix("transformer."): row for row in trainer.talweg_optimizer.explain()
    }
    names = ["wte", "wpe", "h.0.mlp.c_fc", "h.1.mlp.c_fc"]
    assert [found[f"{name}.weight"].rule for name in names] == ["AdamW"] * 3 + ["Muon"]
    assert [found[f"h.1.mlp.{name}.weight"].layout for name in ("c_fc", "c_proj")] == ["oi", "io"]


def test_a_subclass_hears_that_its_own_optimiser_is_not_built(transformers, arguments):
    class Grouping(transformers.Trainer):
        def create_optimizer(self):
            raise AssertionError

    with pytest.warns(UserWarning, match=r"Grouping\.create_optimizer is not called"):
        trainer = tw.torch.with_recipe(Grouping, RULE)(tiny_gpt2(), arguments())
    assert trainer.create_optimizer().recipe.rule == RULE


def test_with_recipe_names_what_is_wrong(transformers, arguments):
    Trainer, model = transformers.Trainer, tiny_gpt2()
    with pytest.raises(TypeError, match=r"takes the class transformers\.Trainer"):
        tw.torch.with_recipe(Trainer(model, arguments()), RULE)
    with pytest.raises(ValueError, match="expected a Recipe or a rule"):
        tw.torch.with_recipe(Trainer, "muon")
    with pytest.raises(ValueError, match=r"'role'.*'roles'"):
        tw.torch.with_recipe(Trainer, RULE, role={})
    for other in (
        {"optimizers": (torch.optim.SGD(model.parameters()), None)},
        {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})},
    ):
        with pytest.raises(ValueError, match="takes neither optimizers="):
            tw.torch.with_recipe(Trainer, RULE)(model, arguments(), **other)
    trainer = tw.torch.with_recipe(Trainer, RULE)(model, arguments(), train_dataset=rows(TOKENS))
    trainer.optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="takes neither optimizers="):
        trainer.train()

    class UnderDeepSpeed(Trainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.is_deepspeed_enabled = True

    with pytest.raises(ValueError, match="cannot serve DeepSpeed"):
        tw.torch.with_recipe(UnderDeepSpeed, tw.Muon())(model, arguments())


def test_an_optimiser_that_is_handed_over_trains_and_its_checkpoint_serves_with_recipe(
    transformers, arguments, tmp_path
):
    recipe, model = tw.Recipe(tw.SGD(lr=0.1, momentum=0.9)), tiny_gpt2()
    given = {"args": arguments(save_steps=2), "train_dataset": rows(TOKENS)}
    optimizer = tw.torch.Optimizer(model, recipe)
    transformers.Trainer(model, optimizers=(optimizer, None), **given).train()
    assert optimizer.stats()["step"] == STEPS
    resumed = tw.torch.with_recipe(transformers.Trainer, recipe)(tiny_gpt2(), **given)
    resumed.train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_lightning_optimizer_names_what_is_wrong():
    import lightning
    from lightning.pytorch.callbacks import LearningRateMonitor
    from lightning.pytorch.strategies import FSDPStrategy

    def build(recipe, strategy=None, **arguments):
        module = lightning.LightningModule()
        module.layer = torch.nn.Linear(2, 2)
        module.trainer = trainer = lightning.Trainer(logger=False, **arguments)
        if strategy:  # Lightning itself refuses FSDP1 without a GPU
            trainer._accelerator_connector.strategy = strategy
        trainer.strategy.connect(module)
        return tw.torch.lightning_optimizer(module, recipe)

    with pytest.raises(TypeError, match="takes a LightningModule, got Linear"):
        tw.torch.lightning_optimizer(torch.nn.Linear(2, 2), RULE)
    with pytest.raises(ValueError, match=r"cannot serve FSDP1.*ModelParallelStrategy"):
        build(tw.Muon(), FSDPStrategy())
    with pytest.raises(ValueError, match=r"clips at 1\.0.*gradient_clip_val=0\.5"):
        build(tw.Recipe(RULE, clip=tw.Clip(1.0)), gradient_clip_val=0.5)
    with pytest.warns(UserWarning, match="LearningRateMonitor logs the rate before"):
        build(tw.Recipe(RULE, COSINE), callbacks=[LearningRateMonitor()], gradient_clip_val=0.5)


def test_a_second_training_says_that_the_schedule_goes_on(fit):
    trainer = fit(tw.Recipe(RULE, COSINE))
    with pytest.warns(UserWarning, match=f"schedule goes on from step {STEPS}"):
        trainer.train()


FREE = tw.ScheduleFree(tw.SGD(lr=0.5))


def test_the_trainer_evaluates_the_average_and_trains_and_saves_the_weights(fit):
    trainer = fit(FREE, save_steps=2, lr_scheduler_type="constant", max_grad_norm=0.0)
    model, optimizer, data = trainer.model.eval(), trainer.talweg_optimizer, rows(TOKENS[:4])
    with optimizer.averaged():
        expected = model(TOKENS[:4], labels=TOKENS[:4]).loss.item()
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected)
    assert model(TOKENS[:4], labels=TOKENS[:4]).loss.item() != pytest.approx(expected)
    with pytest.raises(ValueError, match="load_best_model_at_end would load"):
        fit(FREE, load_best_model_at_end=True, save_strategy="no")


def test_lightning_validates_the_average_and_trains_and_saves_the_weights(tmp_path):
    import lightning

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, batch):
            return -self.weight.sum()

        def validation_step(self, batch):
            self.seen.append(self.weight.item())

        def configure_optimizers(self):
            recipe = tw.Recipe(tw.SGD(lr=1.0), average=tw.Average())
            return tw.torch.lightning_optimizer(self, recipe)

    batches = torch.utils.data.DataLoader(torch.zeros(2))
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_on_train_epoch_end=False)
    trainer = lightning.Trainer(max_epochs=2, logger=False, callbacks=[saving], accelerator="cpu")
    trainer.fit(module := Line(), batches, batches)
    assert (module.seen, module.weight.item()) == ([0, 0, 1.5, 1.5, 2.5, 2.5], 4)
    assert torch.load(saving.best_model_path, weights_only=False)["state_dict"]["weight"] == 4
