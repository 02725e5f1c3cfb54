"""Moves a run's state between an optax state and a `talweg.Snapshot`."""

from collections.abc import Mapping
from typing import Any

from talweg._config import Count, convert
from talweg._warnings import warn
from talweg.engine.parameters import Hints, listed
from talweg.jax._snapshots.flat import FlatState
from talweg.jax._tree import PyTree
from talweg.recipe.recipe import Recipe, as_recipe
from talweg.rules import Rule
from talweg.snapshot import Snapshot
from talweg.snapshot.contents import capture
from talweg.snapshot.renaming import Names
from talweg.snapshot.transfer import Transfer, check_snapshot


def export_state(
    state: PyTree,
    params: PyTree,
    recipe: Recipe | Rule | None = None,
    *,
    layouts: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    step: int | None = None,
) -> Snapshot:
    """Take a snapshot of an optimiser's state, for another framework or optimiser to go on from.

    Call it outside `jit`.

    Args:
        state: That of talweg's optimiser, or of optax's `adam`, `adamw` or `sgd`. It may be inside
            a chain or another wrapper.
        params: The parameters, which give their names and axes.
        recipe: That of talweg's optimiser, which a state does not hold. It goes into the snapshot.
        layouts: The meaning of each axis, by name pattern, as the optimiser was given it.
        roles: Likewise, what a matrix is.
        step: For an `optax.sgd` without a schedule, which does not count its steps: how many it
            has taken.

    Examples:
        >>> params = {"kernel": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
        >>> tw.jax.export_state(optax.adamw(1e-3).init(params), params)
        <Snapshot of 2 parameters at step 0, from jax: adam>
    """
    flat = FlatState(state, params, _recipe(recipe), Hints.of(layouts, roles))
    return capture(flat.contents(convert(step, Count | None, "step")), flat.hints, flat.read)


def import_state(
    state: PyTree,
    snapshot: Snapshot,
    params: PyTree,
    recipe: Recipe | Rule | None = None,
    *,
    names: Names = None,
    strict: bool = True,
    layouts: Mapping[str, str] | None = None,
    roles: Mapping[str, str] | None = None,
    report: bool = False,
) -> Any:
    """The state in which an optimiser goes on from a snapshot, sharded as `state` is.

    A snapshot that does not fit is a ValueError. Call it outside `jit`.

    Args:
        state: What `tx.init(params)` gives, for talweg's optimiser or for optax's `adam`, `adamw`
            or `sgd`. It may be inside a chain or another wrapper.
        snapshot: From any framework's `export_state`, or from `Snapshot.load`.
        params: The parameters, with the weights that go with the snapshot.
        recipe: That of talweg's optimiser. A state does not show the options `rate_in_momentum`
            and `max_of`, so without it they are taken from the snapshot's recipe. If that has
            none, a warning says where they matter. It is also needed to choose the pruning masks
            that a snapshot lacks. For optax's own optimiser with talweg's `pruner`, give any recipe
            that has the pruner's settings as its `prune`.
        names: Maps the snapshot's names to those in `params`, where they differ by more than a
            framework's habits. A mapping may rename whole modules, and a function may give None
            for a name that stays.
        strict: If False, a parameter whose rule has changed or that the snapshot lacks starts
            afresh, and a warning says which did.
        layouts: The meaning of each axis, by name pattern, as the optimiser was given it.
        roles: Likewise, what a matrix is.
        report: Return the state and an `ImportReport`, in place of that warning.

    Examples:
        >>> snapshot = tw.torch.export_state(tw.torch.Optimizer(torch.nn.Linear(3, 2), tw.AdamW()))
        >>> params = {"kernel": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
        >>> tx = tw.jax.optimizer(snapshot.recipe)
        >>> state = tw.jax.import_state(tx.init(params), snapshot, params)
    """
    check_snapshot(snapshot)
    flat = FlatState(state, params, _recipe(recipe), Hints.of(layouts, roles))
    del state  # so that each of its arrays is freed when it is replaced, unless the caller has it
    transfer = Transfer(
        snapshot,
        "jax",
        flat.records(snapshot.step),
        flat.hints,
        run_keys=flat.run_keys,
        pruning=flat.pruning,
        names=names,
        strict=strict,
    )
    fresh, unused = transfer.report.fresh, transfer.report.unused
    if fresh and not convert(report, bool, "report"):
        warn(f"import_state: these start afresh: {listed(list(fresh))}. report=True says why")
    if unused and not report:
        warn(f"import_state: the snapshot's {listed(unused)} are not used")
    return (flat.written(transfer), transfer.report) if report else flat.written(transfer)


def _recipe(recipe: Recipe | Rule | None) -> Recipe | None:
    return None if recipe is None else as_recipe(recipe)
