"""What each rank does in the tests of DDP and FSDP2. test_torch_distributed.py launches it."""

import copy
import importlib.util
import itertools
import os
import pickle
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fake_accelerator import DEVICE, accelerator
from harness import ALL_RULES, RULES
from run_slot_rules import Anchored, DoG
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch_helpers import (
    Tied,
    assert_identical,
    loss_of,
    set_grads,
    snapshot,
    through_a_file,
    tokens,
    train,
)

import talweg as tw
from talweg.engine import memory
from talweg.torch._distributed import collectives, shards

Optimizer, train_step = tw.torch.Optimizer, tw.torch.train_step
RAMP = tw.schedules.SparsityRamp(final=0.6, begin=1, end=5)

for method in (
    "record_event",
    "wait_event",
):  # torch 2.6's FSDP2 needs them, and its CPU lacks them
    if not hasattr(torch.cpu.Stream, method):
        setattr(torch.cpu.Stream, method, lambda *_: None)


def network():
    """Weights of 5×8 and 1×8 leave some ranks' shards short or empty."""
    torch.manual_seed(0)
    sizes = [(8, 8), (8, 5), (5, 8), (8, 8), (8, 1)]
    return nn.Sequential(*(x for size in sizes for x in (nn.Linear(*size), nn.Tanh()))).double()


def batch(step):
    return torch.randn(50, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def share(x):
    """Uneven on purpose."""
    return x.tensor_split([7, 21, 38][: dist.get_world_size() - 1])[dist.get_rank()]


def loss_fn(model, x):
    return (model(x[:, :8].to(next(model.parameters()).dtype)) - x[:, 8:]).square().mean()


def full_recipe(rule, scope="tensor"):
    return tw.Recipe(rule, None, tw.Clip(0.05), tw.Prune(RAMP, 2, scope))


def alone(recipe, steps):
    """The weights, losses and norms of one process on the whole batches."""
    model, figures = network(), []
    optimizer = Optimizer(model, recipe)
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_fn(model, batch(step))).backward()
        optimizer.step()
        figures.append([loss.item(), optimizer.stats()["grad_norm"]])
    return weights(model), figures, optimizer.stats()


def weights(model):
    whole = (x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters())
    return torch.cat([x.detach().flatten() for x in whole])


def assert_same_on_all_ranks(x):
    dist.all_gather(copies := [x.clone() for _ in range(dist.get_world_size())], x)
    assert all(torch.equal(x, other) for other in copies)


def fsdp(model, shape=None, **options):
    names = ("copies", "shards") if shape else None
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)
    return fully_shard(model, mesh=mesh, **options)


def check_equals_one_process(wrap, recipe, steps=6, **options):
    model = wrap(network())
    optimizer = Optimizer(model, recipe)
    step = train_step(loss_fn, model, optimizer, **options)
    figures = [[float(x) for x in step(share(batch(i)))] for i in range(steps)]
    expected, expected_figures, stats = alone(recipe, steps)
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=1e-8, msg=str(recipe))
    torch.testing.assert_close(figures, expected_figures, rtol=1e-7, atol=0)
    assert optimizer.stats()["sparsity_by_tensor"] == stats["sparsity_by_tensor"]
    assert not [row for row in optimizer.explain() if row.path.startswith("eager")]
    assert_same_on_all_ranks(weights(model))


def check_every_rule():
    for index, rule in enumerate(RULES.values()):
        recipe = full_recipe(rule, ("tensor", "global")[index % 2])
        check_equals_one_process(DistributedDataParallel, recipe, micro_batches=1 + index % 3)
        check_equals_one_process(fsdp, recipe, micro_batches=1 + index % 2)
    check_equals_one_process(lambda model: model, full_recipe(RULES["shampoo"]), micro_batches=2)


def check_sums_over_all_parameters_and_shards():
    of_tensors = (ALL_RULES[name] for name in ("lamb", "cautious", "prodigy"))
    for rule in (DoG(0.1), Anchored(block_size=6), *of_tensors):
        for wrap in (DistributedDataParallel, fsdp):
            check_equals_one_process(wrap, full_recipe(rule))


def check_averages_shard_and_resume(folder):
    def averaged(run, steps):
        model, optimizer = run
        for i in steps:
            optimizer.zero_grad()
            loss_fn(model, batch(i)).backward()
            optimizer.step()
        with torch.no_grad():  # after such a pass, FSDP2 keeps the weights that it has gathered
            before = loss_fn(model, batch(0))
            with optimizer.averaged():
                result = weights(model), loss_fn(model, batch(0))
            assert loss_fn(model, batch(0)) == before != result[1]
        return result

    def build(wrap, recipe):
        return (model := wrap(network())), Optimizer(model, recipe)

    ema = replace(full_recipe(RULES["muon"]), average=tw.Average(0.7))
    for index, recipe in enumerate([ema, full_recipe(ALL_RULES["nested"])]):
        expected = averaged(build(lambda model: model, recipe), range(6))
        for first, second in itertools.permutations([fsdp, DistributedDataParallel]):
            path = folder / f"average {index} {first.__name__}"
            averaged(run := build(first, recipe), range(3))
            shards.reshard(run[0])
            save_or_load(dcp.save, run, path)
            save_or_load(dcp.load, moved := build(second, recipe), path)
            for each in (run, moved):
                torch.testing.assert_close(averaged(each, range(3, 6)), expected, rtol=0, atol=1e-8)


def check_auto_measures_all_the_shards():
    for wrap in (DistributedDataParallel, fsdp):
        check_equals_one_process(wrap, replace(tw.auto(100), prune=full_recipe(tw.SGD()).prune))


def check_sharded_sparsity_follows_the_weights():
    model, sparse = fsdp(network()), network()
    tw.torch.Pruner(sparse, tw.Prune(0.5, block=(1, 2), include="0.weight")).step()
    optimizer = Optimizer(model, tw.Recipe(tw.AdamW(0.5), prune=tw.Prune(0.5, include="0.weight")))
    assert optimizer.stats()["sparsity"] == 0
    with torch.no_grad():
        model[0].weight.copy_(
            distribute_tensor(sparse[0].weight, model[0].weight.device_mesh, [Shard(0)])
        )
    assert optimizer.stats()["sparsity"] == 0.5
    train_step(loss_fn, model, optimizer)(share(batch(0)))
    assert torch.equal(model[0].weight.full_tensor() == 0, sparse[0].weight == 0)
    if dist.get_rank() == 0:
        assert optimizer.stats()["sparsity"] == 0.5


def check_diagnostics_equal_those_of_one_process():
    recipe, found = tw.Recipe(tw.Muon(0.1), clip=tw.Clip(0.05)), []
    for wrap in (lambda model: model, DistributedDataParallel, fsdp):
        optimizer = Optimizer(model := wrap(network()), recipe, diagnostics=True)
        loss_fn(model, batch(0)).backward()
        optimizer.step()
        found.append(optimizer.diagnostics() if dist.get_rank() == 0 or not found else found[0])
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=1e-9, atol=0)


def check_per_replica_clipping():
    """Gradients of +10 and −9 under a limit of 1 average to 0.5, or to 0 if each is clipped."""
    for per_replica, expected in ((False, 0.5), (True, 0.0)):
        layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(layer.weight)
        model = DistributedDataParallel(layer)
        optimizer = Optimizer(model, tw.Recipe(tw.SGD(1.0), clip=tw.Clip(1.0, per_replica)))
        step = train_step(lambda model, x: model(x).mean(), model, optimizer)
        _, norm = step(torch.tensor([[(10.0, -9.0)[dist.get_rank()]]]))
        assert (-layer.weight.item(), norm.item()) == pytest.approx((expected, 0.5), abs=1e-7)
    with pytest.raises(ValueError, match="each replica's own gradient"):
        optimizer.step()
    sharded = fsdp(network())
    with pytest.raises(ValueError, match="each replica's own gradient"):
        train_step(loss_fn, sharded, Optimizer(sharded, optimizer.recipe))


def check_an_unused_branch():
    for rule in RULES.values():
        module = Tied()
        model = DistributedDataParallel(module, find_unused_parameters=True)
        optimizer = Optimizer(model, rule)
        train(model, optimizer, range(3), branch=lambda _: dist.get_rank() == 0)
        before = module.branch.weight.detach().clone()
        train(model, optimizer, range(3), branch=lambda _: False)
        assert_identical(module.branch.weight.detach(), before)
        assert int(optimizer.state[module.branch.weight]["step"]) == 3
        assert_same_on_all_ranks(weights(model))
    plain = Tied()
    optimizer = Optimizer(plain, tw.AdamW())
    train_step(lambda m, x: loss_of(m, x, dist.get_rank() == 0), plain, optimizer)(tokens(0))
    train_step(lambda m, x: loss_of(m, x, False), plain, optimizer)(tokens(1))
    assert int(optimizer.state[plain.branch.weight]["step"]) == 1
    assert_same_on_all_ranks(weights(plain))


def check_all_ranks_skip_together():
    for wrap in (DistributedDataParallel, fsdp):
        model = wrap(network())
        optimizer = Optimizer(model, full_recipe(RULES["shampoo"]))
        loss_fn(model, share(batch(0))).backward()
        grad = next(model.parameters()).grad
        if dist.get_rank() == 1:
            (grad.to_local() if wrap is fsdp else grad)[0, 0] = torch.nan
        before = weights(model)
        optimizer.step()
        assert_identical(weights(model), before)
        assert (optimizer.stats()["step"], optimizer.stats()["skipped"]) == (0, 1)


def check_state_is_divided_and_saved_whole():
    def make():
        torch.manual_seed(dist.get_rank())
        model = DistributedDataParallel(network().bfloat16())
        optimizer = Optimizer(model, replace(full_recipe(RULES["shampoo"]), kahan=True))
        return model, optimizer, train_step(loss_fn, model, optimizer)

    (model, optimizer, step), (twin, resumed, next_step) = make(), make()
    for index in range(4):
        step(share(batch(index)))
    single = Optimizer(network().bfloat16(), optimizer.recipe)
    assert optimizer.explain().state_bytes < 0.65 * single.explain().state_bytes

    patience, collectives.PATIENCE = collectives.PATIENCE, 0.05
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="every rank must call it"):
            optimizer.state_dict()
    collectives.PATIENCE = patience
    dist.barrier()

    saved = through_a_file(optimizer.state_dict())
    single.load_state_dict(saved)
    assert_identical(single.state_dict()["state"], saved["state"])
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    for index in range(4, 8):
        step(share(batch(index))), next_step(share(batch(index)))
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert_same_on_all_ranks(weights(twin).float())


def check_collectives_do_not_grow():
    def count(wrap, layers):
        model = wrap(nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))))
        recipe = tw.Recipe(tw.Shampoo(), clip=tw.Clip(), prune=tw.Prune(0.5))
        optimizer = Optimizer(model, recipe)
        model(torch.ones(2, 8)).sum().backward()
        with torch.profiler.profile() as profile:
            optimizer.step()
        return Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))

    for wrap in (DistributedDataParallel, fsdp):
        assert count(wrap, 3) == count(wrap, 12) != {}


def check_fsdp1_is_refused():
    for original in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": original}
        with pytest.raises(ValueError, match="flattened shard"):
            Optimizer(FullyShardedDataParallel(network(), **options), tw.Muon())


def check_only_served_devices_reach_the_backend():
    """NCCL serves no CPU, where FSDP2 offloads to. Here gloo serves nothing but the CPU."""
    group, recipe = dist.new_group(backend="cpu:gloo"), full_recipe(RULES["shampoo"])

    def train_on(device):
        params = [x.detach().to(device).requires_grad_() for x in network().parameters()]
        optimizer = Optimizer(params, recipe, process_group=group)
        for step in range(3):
            set_grads(params, step)
            optimizer.step()
        state = optimizer.state_dict()["state"]
        return [x.detach().cpu() for x in (*params, state[0]["m_0"], state[2]["m_0"])]

    with accelerator():
        found = train_on(DEVICE)
    torch.testing.assert_close(found, train_on("cpu"))


def check_offloaded_state_stays_with_its_parameter():
    """Its shard is on the CPU while its mesh is of another device, as under FSDP2's offload."""
    torch.meta = torch.cpu  # a mesh looks for its device's module there
    mesh = DeviceMesh.from_group(dist.group.WORLD, "meta")
    placed = DTensor.from_local(torch.empty(2, 3, device="meta"), mesh, [Shard(0)], run_check=False)
    param = nn.Parameter(torch.zeros_like(placed, device="cpu"))
    optimizer = Optimizer([param], tw.SGD(1.0, momentum=0.5))
    for _ in range(2):
        param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_identical(optimizer.state[param]["m"].to_local(), torch.full((2, 3), 1.5))


def check_grad_scaler_on_shards():
    model, scaler = fsdp(network().float()), torch.amp.GradScaler("cpu")
    twin = fsdp(network().float())
    scaled, plain = (Optimizer(x, full_recipe(RULES["muon"])) for x in (model, twin))
    for step in range(3):
        scaled.zero_grad(), plain.zero_grad()
        scaler.scale(loss_fn(model, share(batch(step).float()))).backward()
        if step != 1:
            loss_fn(twin, share(batch(step).float())).backward()
            plain.step()
        elif dist.get_rank() == 1:
            next(model.parameters()).grad.to_local()[0, 0] = torch.inf
        scaler.step(scaled)
        scaler.update()
    assert_identical(weights(model), weights(twin))


def check_without_torchs_private_groups():
    """Two models, each on a mesh of two axes that has half of the four ranks."""
    names, recipe = ("models", "copies", "shards"), full_recipe(RULES["muon"])
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=names)["copies", "shards"]
    for hidden in (False, True):
        model = fully_shard(network(), mesh=mesh)
        with pytest.MonkeyPatch.context() as patch:
            if hidden:
                patch.delattr(DeviceMesh, "_flatten")
                patch.delattr(dist.ProcessGroup, "get_group_store", raising=False)
                patch.delattr(dist.distributed_c10d, "_get_process_group_store")
            optimizer = Optimizer(model, recipe)
            step = train_step(loss_fn, model, optimizer)
            for index in range(3):
                step(batch(index).tensor_split(2)[dist.get_rank() % 2])
            assert optimizer.state_dict()["state"][0]["m"].any()
        torch.testing.assert_close(weights(model), alone(recipe, 3)[0], rtol=0, atol=1e-8)


def check_small_rounds_change_nothing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "bucket_limit", lambda entries, accelerated: 1100)
        for wrap in (DistributedDataParallel, fsdp):
            check_equals_one_process(wrap, full_recipe(RULES["soap"]), steps=4)


def check_copies_under_ddp():
    model = DistributedDataParallel(network())
    optimizer = Optimizer(model, tw.Muon())
    train_step(loss_fn, model, optimizer)(share(batch(0)))
    twins = [optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    dist.all_gather_object(pickles := [None] * dist.get_world_size(), pickle.dumps(optimizer))
    for twin in twins:
        set_grads(twin.param_groups[0]["params"], 1)
        twin.step()
        assert_identical(snapshot(twin), snapshot(optimizer))
    with pytest.raises(RuntimeError, match="share of state that was divided"):
        pickle.loads(pickles[1 - dist.get_rank()]).step()


def check_zero_redundancy_resumes_the_schedule():
    recipe, model = (
        tw.Recipe(tw.AdamW(0.01), tw.schedules.Cosine(8), skip_nonfinite=True),
        network(),
    )
    saved = [None]
    for steps in (range(3), range(3, 6)):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), Optimizer, recipe=recipe)
        if saved[0]:
            optimizer.load_state_dict(saved[0])
        for step in steps:
            optimizer.zero_grad()
            loss_fn(model, batch(step)).backward()
            optimizer.step()
        optimizer.consolidate_state_dict(0)
        dist.broadcast_object_list(
            saved := [optimizer.state_dict() if not dist.get_rank() else None]
        )
    torch.testing.assert_close(weights(model), alone(recipe, 6)[0], rtol=0, atol=1e-12)


def check_no_state_is_made_before_sharding():
    """Accelerate saves and loads the optimiser, shards the model, and swaps the parameters."""
    model, recipe = network(), full_recipe(RULES["muon"])
    optimizer = Optimizer(model, recipe)
    if importlib.util.find_spec("accelerate"):
        import accelerate

        accelerate.Accelerator(cpu=True)
        accelerate.optimizer.AcceleratedOptimizer(optimizer)
    assert {key for table in optimizer.state.values() for key in table} == {"step"}
    optimizer.param_groups[0]["params"][:] = fsdp(model).parameters()
    step = train_step(loss_fn, model, optimizer)
    for index in range(3):
        step(share(batch(index)))
    torch.testing.assert_close(weights(model), alone(recipe, 3)[0], rtol=0, atol=1e-8)


def check_saving_before_the_first_step_takes_no_step():
    model = network()
    optimizer = Optimizer(model, replace(full_recipe(RULES["soap"]), prune=tw.Prune(0.5)))
    assert "m_0" in get_state_dict(model, optimizer)[1]["state"]["0.weight"]
    assert optimizer.stats()["step"] == 0
    assert_identical(weights(model), weights(network()))


def checkpointed(wrap, name, folder, steps, load):
    model = wrap(network())
    optimizer = Optimizer(model, full_recipe(RULES[name]))
    step, path = train_step(loss_fn, model, optimizer), folder / name
    if load:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    for index in steps:
        step(share(batch(index)))
    if not load:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=path)
    return model, step


SAVED = ("adamw", "adafactor", "shampoo", "soap", "muon")


def narrow_run(wrap, name, width="int8"):
    """Its shards end in mid-strip, and its weights are in bfloat16 with a carry."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(150, 70), nn.Linear(128, 33), nn.LayerNorm(4101))
    model = wrap(model.bfloat16())
    recipe = tw.Recipe(RULES[name], kahan=True, state_dtype=width)
    return model, Optimizer(model, recipe, roles={"[01].weight": "hidden"})


def narrow_steps(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for x in model.parameters():
            grad = torch.randn(x.shape, generator=generator).to(x.dtype)
            is_sharded = isinstance(x, DTensor)
            x.grad = distribute_tensor(grad, x.device_mesh, x.placements) if is_sharded else grad
        optimizer.step()
    return weights(model).float()


def save_or_load(action, run, path):
    state = dict(zip(("model", "optim"), get_state_dict(*run), strict=True))
    action(state, checkpoint_id=path)
    set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optim"])


def check_narrow_state_shards_and_resumes(folder):
    by_column = partial(fsdp, shard_placement_fn=lambda x: Shard(1) if x.shape[-1] == 150 else None)
    wraps = {"fsdp": fsdp, "by column": by_column, "ddp": DistributedDataParallel}
    for name in ("adamw", "muon"):
        alone_run = narrow_run(lambda model: model, name, "float32")
        middle, end = (narrow_steps(*alone_run, steps) for steps in (range(3), range(3, 9)))
        for label, wrap in wraps.items():
            run, path = narrow_run(wrap, name), folder / f"narrow {name} {label}"
            narrow_steps(*run, range(3))
            save_or_load(dcp.save, run, path)
            save_or_load(dcp.load, resumed := narrow_run(wrap, name), path)
            result = narrow_steps(*run, range(3, 9))
            assert_identical(narrow_steps(*resumed, range(3, 9)), result)
            assert_same_on_all_ranks(result)
            assert not [row for row in run[1].explain() if row.path.startswith("eager")]
            # Another sharding or none, and another width.
            others = [(fsdp, "int8"), (lambda model: model, "int8"), (fsdp, "float32")]
            for other, width in others:
                save_or_load(dcp.load, moved := narrow_run(other, name, width), path)
                missed = narrow_steps(*moved, range(3, 9)) - end
                assert missed.norm() < 0.08 * (end - middle).norm()  # most of it is their rounding
    sharded = narrow_run(fsdp, "adamw")
    narrow_steps(*sharded, [0])
    assert sharded[1].explain().state_bytes < 0.55 * 3.1 * len(weights(sharded[0]))


def check_snapshots_move_between_shardings():
    def steps(wrap, recipe, numbers, before=None):
        model = network()
        if before:
            nn.utils.vector_to_parameters(weights(before[0]), model.parameters())
        optimizer = Optimizer(model := wrap(model), recipe)
        if before:
            tw.torch.import_state(optimizer, tw.torch.export_state(before[1]))
        for i in numbers:
            optimizer.zero_grad()
            loss_fn(model, batch(i)).backward()
            optimizer.step()
        return model, optimizer

    for name in ("adamw", "soap"):
        recipe, run = replace(full_recipe(RULES[name]), average=tw.Average(0.5)), None
        for i, wrap in enumerate((fsdp, DistributedDataParallel, fsdp, lambda model: model)):
            run = steps(wrap, recipe, (2 * i, 2 * i + 1), run)
        torch.testing.assert_close(weights(run[0]), alone(recipe, 8)[0], rtol=0, atol=1e-8)
    for name in ("adamw", "muon"):
        run, resumed, wide = (
            narrow_run(fsdp, name),
            narrow_run(fsdp, name),
            narrow_run(fsdp, name, "float32"),
        )
        narrow_steps(*run, range(2))
        for model, optimizer in (resumed, wide):
            model.load_state_dict(run[0].state_dict())
            tw.torch.import_state(optimizer, tw.torch.export_state(run[1]))
        assert_identical(narrow_steps(*resumed, range(2, 4)), narrow_steps(*run, range(2, 4)))

    model, optimizer = steps(fsdp, tw.AdamW(0.01), range(2))
    theirs = torch.optim.AdamW(model.parameters())
    tw.torch.import_state(theirs, tw.torch.export_state(optimizer), model)
    for name, x in model.named_parameters():
        assert_identical(theirs.state[x]["exp_avg"].to_local(), optimizer.state[x]["m"].to_local())
        found = tw.torch.export_state(theirs, model).arrays(name)["v"]
        assert_identical(torch.from_numpy(found), optimizer.state[x]["v"].full_tensor())


def four(folder):
    """Other meshes. Then checkpoints, and the death of a rank in the step after them."""
    for name in ("adamw", "adafactor", "muon"):
        recipe = full_recipe(RULES[name])
        check_equals_one_process(lambda model: fsdp(model, (2, 2)), recipe, steps=3)
    by_column = lambda x: Shard(1) if x.shape[1:] == (8,) else None  # noqa: E731
    check_equals_one_process(lambda m: fsdp(m, shard_placement_fn=by_column), recipe, steps=3)
    check_without_torchs_private_groups()
    for name in SAVED:
        checkpointed(fsdp, name, folder, range(4), load=False)
    for name in ("adamw", "muon"):
        narrow_steps(*(run := narrow_run(fsdp, name)), range(3))
        save_or_load(dcp.save, run, folder / f"narrow {name} of four")
    model = DistributedDataParallel(network())
    optimizer = Optimizer(model, tw.Shampoo())
    loss_fn(model, batch(0)).backward()
    dist.barrier()
    if dist.get_rank() == 3:
        os._exit(0)
    with pytest.raises(RuntimeError, match="partly applied"):
        optimizer.step()
    os._exit(0)


def two(folder):
    for name in SAVED:
        for wrap in (fsdp, DistributedDataParallel):
            model, _ = checkpointed(wrap, name, folder, range(4, 8), load=True)
            expected = alone(full_recipe(RULES[name]), 8)[0]
            torch.testing.assert_close(weights(model), expected, rtol=0, atol=1e-8)
    for name in ("adamw", "muon"):
        wide, moved = narrow_run(lambda model: model, name, "float32"), narrow_run(fsdp, name)
        middle, end = (narrow_steps(*wide, steps) for steps in (range(3), range(3, 9)))
        save_or_load(dcp.load, moved, folder / f"narrow {name} of four")
        assert (narrow_steps(*moved, range(3, 9)) - end).norm() < 0.08 * (end - middle).norm()
    check_every_rule()
    check_per_replica_clipping()
    check_an_unused_branch()
    check_collectives_do_not_grow()
    check_fsdp1_is_refused()


def pair(folder):
    """What is quick, and needs no checkpoint of four ranks."""
    check_sums_over_all_parameters_and_shards()
    check_averages_shard_and_resume(folder)
    check_auto_measures_all_the_shards()
    for name in ("adamw", "soap"):
        for wrap in (DistributedDataParallel, fsdp):
            check_equals_one_process(wrap, full_recipe(RULES[name]))
    check_all_ranks_skip_together()
    check_state_is_divided_and_saved_whole()
    check_only_served_devices_reach_the_backend()
    check_offloaded_state_stays_with_its_parameter()
    check_grad_scaler_on_shards()
    check_small_rounds_change_nothing()
    check_copies_under_ddp()
    check_zero_redundancy_resumes_the_schedule()
    check_saving_before_the_first_step_takes_no_step()
    check_no_state_is_made_before_sharding()
    check_narrow_state_shards_and_resumes(folder)
    check_snapshots_move_between_shardings()


def three(folder):
    check_diagnostics_equal_those_of_one_process()
    check_sharded_sparsity_follows_the_weights()
    check_every_rule()


if __name__ == "__main__":
    ranks.serve(four, two, pair, three)
