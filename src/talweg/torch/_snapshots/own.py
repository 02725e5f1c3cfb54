"""Snapshots of talweg's optimiser. Arrays are gathered, or written in place, one at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from talweg.engine import averages
from talweg.engine.narrow import has_8_bits, scales_of
from talweg.engine.state import AVERAGE, run_state
from talweg.snapshot import ImportReport, Snapshot
from talweg.snapshot.contents import Contents, capture, plain_counters, recipe_table
from talweg.snapshot.masks import Pruning
from talweg.snapshot.records import Record, next_rate
from talweg.snapshot.renaming import Names
from talweg.snapshot.storage import in_blocks, joined
from talweg.snapshot.transfer import Transfer
from talweg.torch import _parameters
from talweg.torch._distributed import shards
from talweg.torch._optimizer import Optimizer
from talweg.torch._step import narrow
from talweg.torch._step.executor import Executor
from talweg.torch._step.step_counter import StepCounter


def export(optimizer: Optimizer, model: nn.Module | None) -> Snapshot:
    training = optimizer._training
    training.counter.check_whole()
    executor = _executor(optimizer, "export_state()")
    counters, recipe = plain_counters(training.counter.settle()), recipe_table(optimizer.recipe)
    records = _records(optimizer, executor, model, counters.step)
    run = {key: float(x) for key, x in training.counter.run.items()}

    def array(index: int, key: str) -> np.ndarray:
        return joined(executor.plan.entries[index], key, partial(_read, executor, index))

    return capture(Contents("torch", recipe, counters, run, records), training.hints, array)


def take(
    optimizer: Optimizer, snapshot: Snapshot, model: nn.Module | None, names: Names, strict: bool
) -> ImportReport:
    training, recipe = optimizer._training, optimizer.recipe
    if training.counter.is_swapped:
        raise averages.while_swapped("load")
    if training.counter.damage and optimizer._backward_hooks:
        optimizer._backward_hooks.reset()
    executor = _executor(optimizer, "import_state()")
    training.counter.settle()
    targets = _records(optimizer, executor, model, snapshot.step)
    transfer = Transfer(
        snapshot,
        "torch",
        targets,
        training.hints,
        run_keys=run_state(recipe),
        pruning=Pruning(recipe.prune, partial(_weights, executor)) if recipe.prune else None,
        names=names,
        strict=strict,
    )
    training.counter.damage = "import_state() was interrupted"
    for index, entry in enumerate(executor.plan.entries):
        unwritten = {*entry.state}
        for key, x in transfer.arrays(index):
            for block_key, block in in_blocks(entry, key, x):
                unwritten -= _write(executor, index, block_key, torch.from_numpy(block))
        for key in unwritten:
            _reset(executor, index, key)
    executor.state.counts[:] = transfer.counts
    training.counter = StepCounter(recipe, transfer.counters, transfer.run)
    training.stamp(optimizer.param_groups)
    return transfer.report


def _executor(optimizer: Optimizer, caller: str) -> Executor:
    optimizer._close_step(caller)
    executor = optimizer._executor()
    if any(param.is_meta for param in executor.params):
        raise ValueError(f"{caller} needs real tensors, and the parameters are on the meta device")
    if executor.ownership and (executor.owners or executor.ownership.sharded):
        executor.ownership.collectives.meet(caller)
    return executor


def _records(
    optimizer: Optimizer, executor: Executor, model: nn.Module | None, step: int
) -> list[Record]:
    """A matrix rule's state is in the axes that the optimiser has found, whatever a model says."""
    known = {} if model is None else dict(zip(*_parameters.survey(model), strict=True))
    records, rules = [], optimizer._training.rules
    rows = zip(executor.plan.entries, executor.params, executor.state.counts.tolist(), strict=True)
    for entry, param, count in rows:
        rate = next_rate(optimizer.recipe, rules.rule(entry.route), step)
        record = Record.of_entry(entry, count, rate)
        if param in known:
            told = Record.of(known[param], record.rule, ())
            axes = record if entry.batched or record.name == told.name else told
            record = replace(record, names=told.names, layout=axes.layout, is_vector=axes.is_vector)
            record = replace(record, axes_from=axes.axes_from)
        records.append(record)
    return records


def _read(executor: Executor, index: int, key: str) -> np.ndarray:
    """All of an array's values. An 8-bit carry stays in its codes, which need the weights."""
    entry, table = executor.plan.entries[index], executor.state.own[index]
    if index in executor.owners and key not in ("mask", AVERAGE):
        keys = (key, *scales_of(key, entry.state))
        table = {name: executor.from_owner(index, name) for name in keys}
    is_carry_code = key == "carry" and has_8_bits(table[key])
    values = table[key] if is_carry_code else narrow.decoded(entry, table, key)
    return shards.whole(values).numpy(force=True)


def _weights(executor: Executor, index: int) -> np.ndarray:
    param = executor.params[index]
    dtype = torch.promote_types(param.dtype, torch.float32)
    return shards.whole(param.detach()).to("cpu", dtype).numpy()


def _write(executor: Executor, index: int, key: str, x: Tensor) -> set[str]:
    """Write this rank's part of a whole array, and give the keys that it and its scales have."""
    entry, own, table = executor.plan.entries[index], executor.state.own[index], {key: x}
    # Recoding a carry may gather the weights, so ranks that do not hold it must take part too.
    if (entry.state[key].code or has_8_bits(x)) and (key in own or key == "carry"):
        like = own.get(key, torch.empty(x.shape, device="meta"))
        narrow.recode(entry, table, key, like, executor.params[index])
    for name in table.keys() & own.keys():
        shards.local(own[name], own[name]).copy_(shards.local(table[name], own[name]))
    return {key, *scales_of(key, entry.state)}


def _reset(executor: Executor, index: int, key: str) -> None:
    """A rule's copies of the weights are made by the parameter's first update."""
    spec, x = executor.plan.entries[index].state[key], executor.state.own[index].get(key)
    if key == AVERAGE and x is not None:
        shards.local(x, x).copy_(shards.local(executor.params[index], x))
    elif x is not None:
        shards.local(x, x).fill_(0 if spec.is_copy else float(spec.fill))
