"""Moves a run's state between a Keras optimiser and a `talweg.Snapshot`."""

from collections.abc import Mapping
from typing import Any

import keras

from talweg._config import WrongType
from talweg.engine.parameters import Hints
from talweg.keras import _averages
from talweg.keras._optimizer import Optimizer, optimizer_of
from talweg.keras._snapshots.holders import Holder, NativeHolder, OwnHolder
from talweg.snapshot import ImportReport, Snapshot
from talweg.snapshot.contents import capture
from talweg.snapshot.renaming import Names
from talweg.snapshot.transfer import Transfer, check_snapshot


def export_state(
    optimizer: keras.optimizers.Optimizer | keras.Model,
    model: keras.Layer | None = None,
    *,
    layouts: Mapping[str, str] | None = None,
) -> Snapshot:
    """Take a snapshot of the optimiser's state, for another framework or optimiser to go on from.

    Args:
        optimizer: talweg's, or Keras' Adam, AdamW or SGD, or a model that was compiled with one.
        model: The model that it trains, if that was not compiled with it. It builds an optimiser
            that is not built yet, and shows the axes of its variables.
        layouts: For Keras' own optimisers: the meaning of each axis, by name pattern, where the
            model does not show it.

    Examples:
        >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
        >>> model.compile(keras.optimizers.AdamW(), "mse")
        >>> tw.keras.export_state(model)
        <Snapshot of 2 parameters at step 0, from keras: adamw>
    """
    holder = _holder(optimizer, model, layouts)
    return capture(holder.contents(), holder.hints, holder.read)


def import_state(
    optimizer: keras.optimizers.Optimizer | keras.Model,
    snapshot: Snapshot,
    model: keras.Layer | None = None,
    *,
    names: Names = None,
    strict: bool = True,
    layouts: Mapping[str, str] | None = None,
) -> ImportReport:
    """Have the optimiser go on from a snapshot. Load the model's weights first.

    The optimiser keeps its own recipe and rate. A snapshot that does not fit is a ValueError, and
    changes nothing.

    Args:
        optimizer: talweg's, or Keras' Adam, AdamW or SGD, or a model that was compiled with one.
        snapshot: From any framework's `export_state`, or from `Snapshot.load`.
        model: The model that it trains, if that was not compiled with it. It builds an optimiser
            that is not built yet, and shows the axes of its variables.
        names: Maps the snapshot's names to the variables' paths, where they differ by more than a
            framework's habits. A mapping may rename whole layers, and a function may give None
            for a name that stays.
        strict: If False, a variable whose rule has changed or that the snapshot lacks starts
            afresh, and the result says which did.
        layouts: For Keras' own optimisers: the meaning of each axis, by name pattern, where the
            model does not show it.

    Examples:
        >>> layers = torch.nn.ModuleDict({"head": torch.nn.Linear(3, 2)})
        >>> snapshot = tw.torch.export_state(tw.torch.Optimizer(layers, tw.AdamW()))
        >>> model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="head")])
        >>> model.compile(tw.keras.Optimizer(tw.AdamW()), "mse")
        >>> print(tw.keras.import_state(model, snapshot))
        2 parameters keep their state.
    """
    check_snapshot(snapshot)
    holder = _holder(optimizer, model, layouts)
    transfer = Transfer(
        snapshot,
        "keras",
        holder.records(snapshot.step),
        holder.hints,
        run_keys=holder.run_keys,
        pruning=holder.pruning,
        names=names,
        strict=strict,
    )
    holder.write(transfer)
    return transfer.report


def _holder(source: Any, model: keras.Layer | None, layouts: Mapping[str, str] | None) -> Holder:
    optimizer = optimizer_of(source)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise WrongType(f"expected a Keras optimiser or a compiled model, but found {optimizer!r}")
    if model is not None and not isinstance(model, keras.Layer):
        raise WrongType(f"model must be a Keras model or layer, got {model!r:.80}")
    compiled = source if isinstance(source, keras.Model) else _averages.model_of(optimizer)
    optimizer_of(compiled)  # on JAX, this takes the variables back from a `fit` that is under way
    model = compiled if model is None else model
    if not optimizer.built:
        if model is None or not model.trainable_variables:
            raise ValueError(
                "the optimiser has not seen the variables yet: pass the built model, or call "
                "optimizer.build(model.trainable_variables)"
            )
        optimizer.build(model.trainable_variables)
    if not isinstance(optimizer, Optimizer):
        return NativeHolder(optimizer, model, Hints.of(layouts, None))
    if layouts is not None:
        raise TypeError("layouts= is for Keras' own optimisers; talweg's knows that already")
    return OwnHolder(optimizer, optimizer._survey.model if model is None else model)
