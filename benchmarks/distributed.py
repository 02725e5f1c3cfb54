"""Matrix rules divided between two gloo ranks of one thread each, against one such rank."""

import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

import talweg as tw
from benchmarks.shapes import Shapes, matrices
from benchmarks.timing import at_most, interleave, show
from benchmarks.torch_setup import with_fresh_gradients

RANKS = 2


def optimizer(rule: tw.Rule, shapes: Shapes, divided: bool) -> tw.torch.Optimizer:
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes.values()]
    group = distributed.group.WORLD if divided else None
    recipe = tw.Recipe(rule, clip=tw.Clip())
    return tw.torch.Optimizer(params, recipe, roles={"*": "hidden"}, process_group=group)


def traffic(rule: tw.Rule, layers: int) -> list[object]:
    """The collectives of one step, and the bytes that this rank sends in the exchange."""
    shapes = matrices(128, layers)
    step = with_fresh_gradients(optimizer(rule, shapes, divided=True), 1)
    with (
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as sums,
        mock.patch.object(
            distributed, "all_to_all_single", wraps=distributed.all_to_all_single
        ) as swaps,
    ):
        step()
    weights = sum(rows * columns for rows, columns in shapes.values())
    sent = sum(call.args[1].nbytes for call in swaps.call_args_list)
    return [
        len(shapes),
        sums.call_count + swaps.call_count,
        sent,
        4 * weights * (RANKS - 1) // RANKS,
    ]


def compare(rule: tw.Rule, rank: int) -> list[object]:
    alone, divided = (optimizer(rule, matrices(128), flag) for flag in (False, True))
    steps = {"one": with_fresh_gradients(alone) if rank == 0 else lambda: None}
    steps["two"] = with_fresh_gradients(divided)
    one, two = interleave(steps, rounds=7, calls=10, wait=distributed.barrier).values()
    whole, part = (torch.tensor(x.explain().state_bytes) for x in (alone, divided))
    distributed.all_reduce(part, distributed.ReduceOp.MAX)
    state = [int(whole), int(part), at_most(float(part / whole), 0.6)]
    return [rule.name, one, two, at_most(two / one, 0.7), *state]


def work(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    times = [compare(rule, rank) for rule in (tw.Shampoo(), tw.SOAP())]
    sent = [traffic(tw.Shampoo(), layers) for layers in (2, 4, 8)]
    if rank == 0:
        columns = [
            "1 rank, ms",
            "2 ranks, ms",
            "ratio",
            "state of 1",
            "state of each of 2",
            "ratio",
        ]
        show("Width 128, 16 matrices, one thread a rank", ["rule", *columns], times)
        columns = ["matrices", "collectives a step", "bytes sent", "4P(W − 1)/W"]
        show("What a rank sends under Shampoo with clipping", columns, sent)
    distributed.barrier()  # gloo can abort a process that exits straight after exchanging tensors
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (str(Path(folder, "store")),), RANKS)
