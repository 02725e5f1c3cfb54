"""`in_backward=True` gives the ordinary step's result, or an error that names the cause."""

import copy
import dataclasses
import gc
import pickle
import signal
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from fake_accelerator import DEVICE, accelerator
from run_slot_rules import DoG
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch_helpers import (
    Tied,
    assert_identical,
    every_rule,
    leaves,
    loss_of,
    snapshot,
    through_a_file,
    tokens,
    train,
)
from trainer_helpers import TOKENS, logged, plain_loop, rows, tiny_gpt2

import talweg as tw
from talweg.torch._in_backward import refusals, step
from talweg.torch._step.batching import Batcher

RULE = tw.AdamW(lr=0.01)
COSINE = tw.schedules.Cosine(8)


def start(recipe=RULE, make=Tied, in_backward=True, **options):
    model = make()
    return model, tw.torch.Optimizer(model, recipe, in_backward=in_backward, **options)


def backward(model, seed=0):
    loss_of(model, tokens(seed)).backward()


def five_steps(model, optimizer):
    train(model, optimizer, range(5), branch=lambda step: step % 3 != 1)


def assert_like_the_ordinary_step(loop=five_steps, recipe=RULE, make=Tied, **options):
    """Gives the two optimisers, the ordinary one first."""
    runs = [start(recipe, make, on, **options) for on in (False, True)]
    for run in runs:
        loop(*run)
    (_, ordinary), (model, ours) = runs
    assert_identical(snapshot(ours), snapshot(ordinary))
    assert ours.stats() == ordinary.stats() and ours.stats()["step"] > 0
    assert all(param.grad is None for param in model.parameters())
    return ordinary, ours


def assert_damaged(optimizer):
    for call in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match="partly applied"):
            call()


def chain(depth=6):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))


@pytest.mark.parametrize("width", ["bfloat16", "int8"])
def test_narrow_state_rounds_as_in_the_ordinary_step(width):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(70, 70) for _ in range(4))).bfloat16()

    def loop(model, optimizer):
        for _ in range(3):
            model(torch.eye(70).bfloat16()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_like_the_ordinary_step(loop, tw.Recipe(RULE, kahan=True, state_dtype=width), make)


def run_chain(model, optimizer, forward=lambda model, x: model(x)):
    for seed in range(3):
        x = torch.randn(5, 4, generator=torch.Generator().manual_seed(seed)).requires_grad_()
        forward(model, x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@every_rule
@pytest.mark.parametrize("batches", [3, 32])
def test_every_rule_with_tied_and_unused_weights(rule, batches, monkeypatch):
    monkeypatch.setattr(step, "_BATCHES", batches)
    refused = pytest.raises(ValueError, match="cannot serve Prodigy")
    with refused if rule.name == "prodigy" else nullcontext():
        assert_like_the_ordinary_step(recipe=tw.Recipe(rule, COSINE))


def test_it_follows_torchs_adamw_under_a_scheduler():
    (model, ours), twin = start(tw.AdamW(lr=0.01, weight_decay=0.1)), Tied()
    theirs = torch.optim.AdamW(twin.parameters(), lr=0.01, weight_decay=0.1)
    for each, optimizer in ((model, ours), (twin, theirs)):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for seed in range(4):
            train(each, optimizer, [seed])
            scheduler.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_gradients_are_freed_during_the_backward_pass():
    model, optimizer = start(make=lambda: chain(64))
    before, held = copy.deepcopy(model), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: held.append(sum(x.numel() for x in model.parameters() if x.grad is not None))
        )
    model(torch.ones(4)).sum().backward()
    assert max(held) == 64 * 20 // 32
    assert not torch.equal(model[-1].weight, before[-1].weight)
    assert optimizer.stats()["step"] == 0
    optimizer.step()
    assert optimizer.stats()["step"] == 1


def test_batches_that_recur_are_sorted_once(monkeypatch):
    model, optimizer = start()
    five_steps(model, optimizer)
    monkeypatch.setattr(Batcher, "_likeness", None)
    five_steps(model, optimizer)
    assert optimizer.stats()["step"] == 10


@pytest.mark.parametrize(
    ("recipe", "dtype", "options"),
    [
        (tw.Recipe(RULE, kahan=True), torch.bfloat16, {}),
        (tw.Recipe(RULE, layer_decay=0.5), torch.float32, {"fused": False}),
        (dataclasses.replace(tw.auto(8), clip=None), torch.float32, {}),
    ],
    ids=["kahan", "eager", "auto"],
)
def test_the_parts_of_a_recipe(recipe, dtype, options):
    assert_like_the_ordinary_step(recipe=recipe, make=lambda: Tied(dtype), **options)


def test_masks_are_inherited_renewed_and_mended():
    def loop(model, optimizer):
        model.branch.weight.data[0] = 0
        five_steps(model, optimizer)
        for weight in (model.body[0].weight, model.branch.weight):
            weight.data += 0.5
            optimizer.state[weight]["mask"].zero_()
        train(model, optimizer, [5], branch=lambda step: False)

    recipe = tw.Recipe(RULE, prune=tw.Prune(0.5, every=3))
    _, ours = assert_like_the_ordinary_step(loop, recipe)
    assert ours.stats()["sparsity"] == 0.5


@pytest.mark.parametrize("fused", [True, False])
def test_diagnostics(fused):
    ordinary, ours = assert_like_the_ordinary_step(diagnostics=True, fused=fused)
    assert ours.diagnostics() == ordinary.diagnostics()
    resting = [name for name, figures in ours.diagnostics().items() if not figures["grad_rms"]]
    assert resting == ["branch.weight", "branch.bias"]


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients(lazy):
    def make():
        torch.manual_seed(0)
        return nn.ModuleList([nn.Embedding(10, 4, sparse=True) for _ in range(3)])

    def loop(model, optimizer):
        for seed in range(3):
            optimizer.zero_grad()
            sum(table(tokens(seed, 4)) for table in model).square().sum().backward()
            optimizer.step()

    assert_like_the_ordinary_step(loop, tw.Recipe(RULE, lazy=lazy), make)


def test_parameters_that_share_memory_wait_for_the_step():
    def make():
        model = chain()
        model[4].weight.data = model[1].weight.data
        return model

    assert_like_the_ordinary_step(run_chain, make=make)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def forward(model, x):
        for part in (model[:2], model[2:4], model[4:]):
            x = checkpoint(part, x, use_reentrant=reentrant)
        return x

    assert_like_the_ordinary_step(lambda *run: run_chain(*run, forward), make=chain)


def test_a_shared_weight_needs_checkpoints_that_are_not_reentrant():
    def twice(reentrant):
        once = lambda model, x: checkpoint(model, x, use_reentrant=reentrant)  # noqa: E731
        return lambda *run: run_chain(*run, lambda model, x: once(model, once(model, x)))

    assert_like_the_ordinary_step(twice(False), make=chain)
    model, optimizer = start(make=chain)
    with pytest.raises(RuntimeError, match=r"second gradient.*use_reentrant=False"):
        twice(True)(model, optimizer)
    assert_damaged(optimizer)


def test_autograd_notices_a_detached_use_of_an_updated_weight():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run_chain(*start(make=chain), lambda model, x: model(x @ model[-1].weight.detach()))


def test_accumulation_closures_autocast_and_autograd_grad():
    def loop(model, optimizer):
        def closure():
            optimizer.zero_grad()
            with optimizer.accumulating():
                backward(model, 1)
            with torch.autocast("cpu"):
                loss = loss_of(model, tokens(2), branch=False)
                (slope,) = torch.autograd.grad(loss, model.body[0].weight, create_graph=True)
                (loss + slope.square().sum()).backward(retain_graph=True)
            return loss

        assert optimizer.step(closure) > optimizer.step(closure)
        optimizer.zero_grad()
        with optimizer.accumulating():
            backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    assert_like_the_ordinary_step(loop, tw.Muon(lr=0.01))


def test_the_model_and_the_groups_may_change_between_steps():
    def make():
        model = Tied()
        model.body[2].requires_grad_(False)
        return model

    def loop(model, optimizer):
        train(model, optimizer, [0])
        optimizer.zero_grad()
        model.body[2].requires_grad_(True)
        model.body[0].requires_grad_(False)
        model.double()
        optimizer.state.clear()
        (extra,) = leaves((3,), dtype=torch.float64)
        optimizer.add_param_group({"params": [extra], "lr": 0.1})
        (loss_of(model, tokens(1)) * extra.square().sum()).backward()
        assert (extra.grad is None) == (model.body[2].weight.grad is None) == optimizer.in_backward
        optimizer.step()

    assert_like_the_ordinary_step(loop, make=make)


def test_a_compiled_model_and_a_compiled_loop():
    def loop(model, optimizer):
        @torch.compile(backend="eager")
        def train_on(batch):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()

        train(torch.compile(model, backend="aot_eager", fullgraph=True), optimizer, range(2))
        train_on(tokens(2))

    assert_like_the_ordinary_step(loop)


def test_gradients_may_arrive_on_other_threads():
    def make():
        return nn.ModuleList([chain(), chain()])

    def loop(model, optimizer):
        losses = [part(torch.ones(4)).square().sum() for part in model]
        threads = [threading.Thread(target=loss.backward) for loss in losses]
        for call in (*(x.start for x in threads), *(x.join for x in threads), optimizer.step):
            call()

    assert_like_the_ordinary_step(loop, make=make)


def test_on_an_accelerator_only_the_first_steps_wait_for_the_device():
    def run(device, in_backward, reads=lambda: 0):
        model, optimizer = start(RULE, lambda: chain().to(device), in_backward, fused=False)
        for seed in range(4):
            before = reads()
            for param in model.parameters():  # autograd does not run on the simulated device
                param.grad = torch.full(param.shape, seed - 1.5).to(device)
                if in_backward:
                    torch.no_grad()(optimizer._backward_hooks.receive)(param)
            optimizer.step()
            optimizer.zero_grad()
        assert reads() == before
        return [param.detach().cpu() for param in model.parameters()]

    with accelerator() as simulation:
        weights = run(DEVICE, True, lambda: simulation.reads)
    assert_identical(weights, run("cpu", False))


def test_train_step_accumulates_and_measures_the_norm():
    runs = [start(in_backward=on) for on in (False, True)]
    steps = [tw.torch.train_step(loss_of, *run, micro_batches=3) for run in runs]
    for seed in range(2):
        torch.testing.assert_close(*(each(tokens(seed)) for each in steps))
    assert_identical(*(snapshot(optimizer) for _, optimizer in runs))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (tw.auto(10), r"a clip.*dataclasses.replace\(recipe, clip=None\)"),
        (tw.Recipe(RULE, skip_nonfinite=True), "skip_nonfinite"),
        (tw.Recipe(RULE, overrides={"branch.*": DoG()}), "DoG, which sums"),
    ],
)
def test_recipes_that_need_all_the_gradients_are_refused(recipe, message):
    with pytest.raises(ValueError, match=message):
        start(recipe)
    _, optimizer = start(recipe, in_backward=False)
    with pytest.raises(ValueError, match=message):
        optimizer.in_backward = True


@pytest.fixture
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_are_refused_whenever_they_are_applied(one_rank, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    ddp, mesh = nn.parallel.DistributedDataParallel, init_device_mesh("cpu", (1,))
    with pytest.raises(ValueError, match="DDP"):
        start(make=lambda: ddp(chain()))
    with pytest.raises(ValueError, match="DDP"):
        start(process_group=distributed.group.WORLD)
    model, optimizer = start(make=chain)
    with pytest.raises(RuntimeError, match="DDP"):
        run_chain(ddp(model), optimizer)

    model, optimizer = start(make=chain)
    fully_shard(model, mesh=mesh)
    with pytest.raises(ValueError, match="FSDP2"):
        start(make=lambda: model)
    optimizer.param_groups[0]["params"] = list(model.parameters())  # as Accelerate does
    with pytest.raises(ValueError, match="FSDP2"):
        run_chain(model, optimizer)

    model, optimizer = start()
    monkeypatch.setattr(refusals, "world_size", lambda: 2)
    with pytest.raises(ValueError, match="several ranks"):
        backward(model)
    assert_identical(model.state_dict(), Tied().state_dict())


def test_create_graph_is_refused_before_any_weight_changes():
    model, optimizer = start()
    with pytest.raises(ValueError, match="create_graph"):
        loss_of(model, tokens(0)).backward(create_graph=True)
    assert_identical(snapshot(optimizer), snapshot(start()[1]))


class Forwarding:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


class Opaque:
    def __init__(self, optimizer):
        self.param_groups, self.step = optimizer.param_groups, optimizer.step


@pytest.mark.parametrize("wrap", [lambda x: x, Forwarding, Opaque])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_scaler_is_refused_at_its_first_step(wrap, unscale):
    (model, optimizer), scaler = start(), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, tokens(0))).backward()
    given = wrap(optimizer)
    if unscale:
        scaler.unscale_(given)
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(given)
    assert_damaged(optimizer)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (backward, r"second gradient.*accumulating\(\)"),
        (lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e9), "clip_grad_norm_"),
        (lambda model: model.head.weight.grad.data.div_(2), "embedding.weight was changed"),
        (lambda model: model.zero_grad(), r"model.zero_grad\(\)"),
        (lambda model: setattr(model.branch.bias, "grad", torch.ones(6)), "branch.bias was chan"),
        (lambda model: model.double(), "their state changed"),
    ],
    ids=["backward", "clip", "data", "clear", "assign", "convert"],
)
def test_what_spoils_a_step_is_named_and_a_checkpoint_repairs_it(between, message):
    def loop(model, optimizer):
        train(model, optimizer, [0])
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
        if optimizer.in_backward:
            backward(model)
            with pytest.raises(RuntimeError, match=f"partly applied.*{message}"):
                between(model)
                optimizer.step()
            assert_damaged(optimizer)
            model.float().load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        else:
            optimizer.zero_grad()
        backward(model, 1)
        optimizer.step()

    assert_like_the_ordinary_step(loop)


@pytest.mark.parametrize(
    "call",
    [
        lambda optimizer: optimizer.zero_grad(),
        lambda optimizer: optimizer.state_dict(),
        lambda optimizer: optimizer.add_param_group({"params": leaves((2,))}),
        lambda optimizer: optimizer.accumulating().__enter__(),
        lambda optimizer: setattr(optimizer, "in_backward", False),
        copy.deepcopy,
        pickle.dumps,
    ],
)
def test_what_needs_a_whole_step_is_refused_and_spoils_nothing(call):
    def loop(model, optimizer):
        backward(model)
        if optimizer.in_backward:
            with pytest.raises(RuntimeError, match=r"Call step\(\) first"):
                call(optimizer)
        assert optimizer.explain().rows
        optimizer.step()

    assert_like_the_ordinary_step(loop)


def test_a_rate_that_changes_too_late_raises_after_a_whole_step():
    def loop(model, optimizer):
        backward(model)
        if not optimizer.in_backward:
            return optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(RuntimeError, match="lr or another setting changed"):
            optimizer.step()
        return optimizer.state_dict()

    assert_like_the_ordinary_step(loop)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_after_a_failed_backward_pass_step_applies_what_arrived(error):
    def fail(_):
        raise error

    def loop(model, optimizer):
        middle = model[:2](torch.ones(4))
        middle.register_hook(fail)
        with pytest.raises(error):
            model[2:](middle).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        run_chain(model, optimizer)

    assert_like_the_ordinary_step(loop, make=chain)


def test_ctrl_c_waits_for_the_end_of_a_batch(monkeypatch):
    def interrupt(params):
        signal.raise_signal(signal.SIGINT)

    model, optimizer = start(tw.SGD(1.0), chain)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.autograd.graph, "increment_version", interrupt)
        model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert_identical(model[-1].bias, chain()[-1].bias - 1)
    assert optimizer.state[model[-1].bias]["step"] == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_in_its_own_backward_pass(clone):
    model, optimizer = start()
    train(model, optimizer, [0])
    twin, copied = clone((model, optimizer))
    assert copied.in_backward and b"talweg" not in pickle.dumps(model)
    backward(twin, 1)
    assert twin.branch.weight.grad is None
    copied.step()
    train(model, optimizer, [1])
    assert_identical(snapshot(copied), snapshot(optimizer))


@pytest.mark.parametrize("dropped", [True, False])
def test_an_optimiser_that_is_dropped_or_switched_off_leaves_the_model_alone(dropped):
    model, optimizer = start()
    train(model, optimizer, [0])
    before, alive = copy.deepcopy(model.state_dict()), weakref.ref(optimizer)
    if dropped:
        del optimizer
        assert alive() is None
    else:
        optimizer.in_backward = False
    backward(model)
    assert_identical(model.state_dict(), before)
    assert all(param.grad is not None for param in model.parameters())


def test_an_optimiser_that_is_dropped_within_a_step_says_so():
    model, optimizer = start()
    backward(model)
    with pytest.warns(RuntimeWarning, match="was dropped"):
        del optimizer


def test_two_optimisers_may_share_a_model_and_not_a_parameter():
    model = chain()
    halves = [tw.torch.Optimizer(x, RULE, in_backward=True) for x in (model[:3], model[3:])]
    whole = tw.torch.Optimizer(model, RULE, in_backward=True)
    with pytest.raises(ValueError, match="two optimisers"):
        run_chain(model, whole)
    assert_identical(model.state_dict(), chain().state_dict())

    gc.collect()
    whole.cycle = whole
    del whole
    twin, ordinary = start(make=chain, in_backward=False)
    for each, optimizers in ((model, halves), (twin, [ordinary])):
        each.zero_grad()
        each(torch.ones(4)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_tied_embeddings_gradient_is_added_to_the_heads_in_place(in_backward):
    model, _optimizer = start(in_backward=in_backward)
    with torch.profiler.profile(record_shapes=True) as profile:
        backward(model)
    sums = [x.name for x in profile.events() if x.input_shapes[:2] == [[10, 6], [10, 6]]]
    assert ("aten::add" in sums, "aten::add_" in sums) == (not in_backward, in_backward)


def reference_gpt2():
    model = tiny_gpt2(dropout=0.0)
    return plain_loop(model, torch.optim.SGD(model.parameters(), 0.1), TOKENS[:8].split(4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_grad_norm": 0}, None),
        ({}, "max_grad_norm=1.0"),
        ({"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "accumulation_steps=2"),
    ],
)
def test_hugging_faces_trainer(changes, message, tmp_path):
    from transformers import Trainer, TrainingArguments

    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings |= {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(tmp_path, use_cpu=True, **settings | changes)
    kind = tw.torch.with_recipe(Trainer, tw.SGD(0.1), in_backward=True)
    trainer = kind(tiny_gpt2(dropout=0.0), arguments, train_dataset=rows(TOKENS))
    with pytest.raises(ValueError, match=message) if message else nullcontext():
        trainer.train()
    expected = tiny_gpt2() if message else reference_gpt2()
    torch.testing.assert_close(trainer.model.state_dict(), expected.state_dict())
    assert not logged(trainer, "grad_norm")


@pytest.mark.parametrize(
    "changes", [{}, {"gradient_clip_val": 0.5}, {"accumulate_grad_batches": 2}], ids=str
)
def test_lightning(changes):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_gpt2(dropout=0.0)

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return tw.torch.lightning_optimizer(self, tw.SGD(0.1), in_backward=True)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module, trainer = Module(), lightning.Trainer(accelerator="cpu", max_steps=2, **quiet | changes)
    with pytest.raises(ValueError, match=next(iter(changes))) if changes else nullcontext():
        trainer.fit(module, torch.utils.data.DataLoader(TOKENS, batch_size=4))
    expected = tiny_gpt2() if changes else reference_gpt2()
    torch.testing.assert_close(module.model.state_dict(), expected.state_dict())
