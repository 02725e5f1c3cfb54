"""GradScaler, which hands talweg its scale and its verdict as it does torch's fused AdamW."""

import pytest
import torch
from torch_helpers import Tied, assert_identical, leaves, loss_of, set_grads, tokens

import talweg as tw


def test_weights_gradients_and_scale_follow_torchs_fused_adamw():
    models = Tied(), Tied()
    optimizers = [
        tw.torch.Optimizer(models[0], tw.AdamW(0.01)),
        torch.optim.AdamW(models[1].parameters(), 0.01, fused=True),
    ]
    scalers = [torch.amp.GradScaler("cpu", growth_interval=2) for _ in models]
    assert optimizers[0]._step_supports_amp_scaling
    for step in range(5):
        for model, optimizer, scaler in zip(models, optimizers, scalers, strict=True):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, tokens(step)) * (torch.inf if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        if step != 2:
            torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in models))
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert scalers[0].get_scale() == scalers[1].get_scale()
    assert (optimizers[0].stats()["step"], optimizers[0].stats()["skipped"]) == (4, 0)


@pytest.mark.parametrize("clip", [None, tw.Clip(0.5)])
@pytest.mark.parametrize("scale", [2.0**70, 2.0**127])
def test_the_scales_that_a_run_without_float16_grows_to_change_nothing(scale, clip):
    weight, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu", scale)
    scaler.scale(weight.sum()).backward()
    scaler.step(tw.torch.Optimizer([weight], tw.Recipe(tw.SGD(1.0), clip=clip)))
    assert weight.item() == (-0.5 if clip else -1.0)


def test_float16_gradients_are_refused_by_the_scaler_and_not_flushed_to_zero():
    weight = torch.zeros(4, dtype=torch.float16, requires_grad=True)
    (scaler := torch.amp.GradScaler("cpu")).scale(weight.float().sum() * 2.0**-30).backward()
    with pytest.raises(ValueError, match="unscale FP16"):
        scaler.step(tw.torch.Optimizer([weight], tw.SGD()))


def test_hooks_and_subclasses_see_unscaled_gradients_and_no_skipped_step():
    def look(optimizer, *_):
        seen.append(optimizer.param_groups[0]["params"][0].grad.item())

    class Subclass(tw.torch.Optimizer):
        def step(self, closure=None):
            look(self)
            super().step()

    weight, seen = torch.zeros(1, requires_grad=True), []
    (hooked := tw.torch.Optimizer([weight], tw.SGD(1.0))).register_step_pre_hook(look)
    for optimizer in (hooked, Subclass([weight], tw.SGD(1.0))):
        scaler = torch.amp.GradScaler("cpu")
        for slope in (3.0, torch.inf):
            weight.grad = scaler.scale(torch.tensor([slope]))
            scaler.step(optimizer)
            scaler.update()
    assert (seen, weight.item()) == ([3.0, 3.0], -6.0)


def test_a_scaler_of_ones_own_works_on_fabrics_wrapper():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    weight, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.step(fabric.setup_optimizers(tw.torch.Optimizer([weight], tw.SGD(1.0))))
    assert weight.item() == -1.0


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients_are_unscaled_too(lazy):
    table, scaler = torch.nn.Embedding(3, 1, sparse=True), torch.amp.GradScaler("cpu")
    torch.nn.init.zeros_(table.weight)
    optimizer = tw.torch.Optimizer(table, tw.Recipe(tw.SGD(1.0), lazy=lazy))
    scaler.scale(table(torch.tensor([0, 2, 2])).sum()).backward()
    scaler.step(optimizer)
    assert table.weight.flatten().tolist() == [-1, 0, -2]
    assert table.weight.grad.to_dense().flatten().tolist() == [1, 0, 2]


def test_a_step_that_raises_can_be_tried_again():
    (weight,), scaler = leaves((4,)), torch.amp.GradScaler("cpu")
    optimizer, expected = tw.torch.Optimizer([weight], tw.SGD(1.0)), weight.detach() - 1
    scaler.scale(weight.sum()).backward()
    optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr must be finite"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = 1.0
    scaler.step(optimizer)
    assert_identical(weight.detach(), expected)


def test_a_wrapper_that_forwards_attributes_gets_unscaled_gradients():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    (weight,), scaler = leaves((4,)), torch.amp.GradScaler("cpu")
    expected = weight.detach() - 1
    scaler.scale(weight.sum()).backward()
    scaler.step(Wrapper(tw.torch.Optimizer([weight], tw.SGD(1.0))))
    assert_identical(weight.detach(), expected)


@pytest.mark.parametrize("scaled", [False, True])
def test_lightning_still_clips_under_mixed_precision(scaled):
    """It refuses to for an optimiser that takes the scale itself."""
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return 3 * self.weight.sum()

        def configure_optimizers(self):
            return tw.torch.Optimizer(self, tw.SGD(1.0))

    kind, scaler = ("16-mixed", torch.amp.GradScaler("cpu")) if scaled else ("bf16-mixed", None)
    precision = lightning.pytorch.plugins.MixedPrecision(kind, "cpu", scaler)
    options = {"accelerator": "cpu", "barebones": True, "max_steps": 1, "gradient_clip_val": 2.0}
    lightning.Trainer(plugins=[precision], **options).fit(module := Module(), [torch.zeros(1)])
    assert module.weight.item() == pytest.approx(-2.0)


def test_accelerate_still_sees_a_skipped_step():
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    params, scaler, skipped = leaves((4,)), torch.amp.GradScaler("cpu"), []
    inner = tw.torch.Optimizer(params, tw.SGD())
    optimizer = accelerate.optimizer.AcceleratedOptimizer(inner, scaler=scaler)
    scaler.scale(torch.ones(()))
    for scale in (1.0, torch.inf, 1.0):
        set_grads(params, 0, scale)
        optimizer.step()
        skipped.append(optimizer.step_was_skipped)
    assert skipped == [False, True, False]
