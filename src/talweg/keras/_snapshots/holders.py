"""Reads and writes the variables of talweg's optimiser, or of one of Keras' own, by parameter."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from talweg._warnings import warn
from talweg.engine import narrow
from talweg.engine.counters import Counters
from talweg.engine.parameters import Hints, listed
from talweg.engine.plan import Entry
from talweg.engine.state import AVERAGE, run_state
from talweg.keras import _hooks, _state
from talweg.keras._backends import backend
from talweg.keras._optimizer import Optimizer
from talweg.keras._parameters import Variable, is_trained
from talweg.keras._snapshots.numbering import renumbered
from talweg.keras._survey import Survey
from talweg.ops import work_dtype
from talweg.snapshot import native
from talweg.snapshot.contents import Contents, plain_counters, recipe_table
from talweg.snapshot.masks import Pruning
from talweg.snapshot.records import Record, next_rate
from talweg.snapshot.storage import decoded, encoded, in_blocks, joined
from talweg.snapshot.transfer import Transfer


class Holder:
    """What every Keras optimiser has: `iterations`, and perhaps accumulators and `use_ema`.

    Keras' own average travels as a recipe's would.
    """

    run_keys: Collection[str] = ()
    pruning: Pruning | None = None

    def __init__(
        self, optimizer: Any, params: Sequence[Variable], model: keras.Layer | None, hints: Hints
    ) -> None:
        self._optimizer, self._params, self._model, self.hints = optimizer, params, model, hints
        self._iterations = _hooks.attribute(optimizer, "_iterations")
        self._accumulation = optimizer.gradient_accumulation_steps or 1
        self._ema_keys = (AVERAGE,) if optimizer.use_ema else ()

    def records(self, step: int) -> list[Record]:
        """With the rates that they would have after `step` steps."""
        raise NotImplementedError

    def contents(self) -> Contents:
        raise NotImplementedError

    def read(self, index: int, key: str) -> np.ndarray:
        raise NotImplementedError

    def write(self, transfer: Transfer) -> None:
        raise NotImplementedError

    def _steps(self) -> int:
        steps, micro_steps = divmod(int(_numpy(self._iterations)), self._accumulation)
        if micro_steps:
            raise ValueError(
                f"the optimiser has accumulated {micro_steps} of a step's {self._accumulation} "
                "gradients, which a snapshot would lose. Export it after a whole step"
            )
        return steps

    def _of(self, index: int, variables: str) -> Variable:
        """A parameter's member of one of the optimiser's lists of variables."""
        position = self._optimizer._get_variable_index(self._params[index])
        return _hooks.attribute(self._optimizer, variables)[position]

    def _ema(self, index: int) -> Variable:
        return self._of(index, "_model_variables_moving_average")

    def _finish(self, transfer: Transfer, steps: int) -> None:
        """Keras' average would otherwise start from zeros, and replace the weights in the end."""
        backend.restore(self._iterations, np.array(steps * self._accumulation))
        for index, param in enumerate(self._params):
            if self._ema_keys and AVERAGE not in transfer.keys(index):
                backend.restore(self._ema(index), _numpy(param))
            if self._accumulation > 1:
                _zero(self._of(index, "_accumulated_gradients"))


class OwnHolder(Holder):
    """talweg's optimiser."""

    def __init__(self, optimizer: Optimizer, model: keras.Layer | None) -> None:
        optimizer._check_not_swapped("save or load")
        self._executor = optimizer._settled()
        super().__init__(optimizer, self._executor.params, model, optimizer._survey.hints)
        self.recipe = self._executor.plan.recipe
        self.run_keys = run_state(self.recipe)
        if self.recipe.prune:
            self.pruning = Pruning(self.recipe.prune, lambda index: _values(self._params[index]))
        if self._ema_keys and self.recipe.average:
            raise ValueError("a snapshot has one average, and this optimiser has use_ema as well")

    def records(self, step: int) -> list[Record]:
        executor = self._executor
        scale, counts = _numpy(executor.scale()), _numpy(executor.state.counts).tolist()
        records = (
            Record.of_entry(entry, count, next_rate(self.recipe, entry.rule, step, scale))
            for entry, count in zip(self._entries_with_true_axes(), counts, strict=True)
        )
        with_ema = [replace(x, by_weight=x.by_weight + self._ema_keys) for x in records]
        return renumbered(with_ema, self._model)

    def _entries_with_true_axes(self) -> list[Entry]:
        """An optimiser that was made without `model=` has guessed the axes, which the model shows.

        Where its steps depend on the guess, so does its state, and the guess must stand.
        """
        entries, prune = list(self._executor.plan.entries), self.recipe.prune
        if self._model is None:
            return entries
        shown = Survey(self.hints, self._model).describe(self._params, self._optimizer._var_key)
        has_structure, doubted = prune and (prune.block or prune.pattern), []
        for index, (entry, parameter) in enumerate(zip(entries, shown, strict=True)):
            if parameter.layout == entry.parameter.layout:
                continue
            if entry.view or (entry.pruned and has_structure):
                doubted.append(entry.name)
            else:
                entries[index] = replace(entry, parameter=parameter)
        if doubted:
            warn(
                f"the optimiser has guessed the axes of {listed(doubted)} wrongly, so their state "
                "will not suit another framework. Make the optimiser with model="
            )
        return entries

    def contents(self) -> Contents:
        self._executor.check_whole()
        self._steps()
        state = self._executor.state
        counters = plain_counters(Counters(*map(_numpy, state.counters)))
        run = {key: float(_numpy(x)) for key, x in state.run.items()}
        recipe, records = recipe_table(self.recipe), self.records(counters.step)
        return Contents("keras", recipe, counters, run, records)

    def read(self, index: int, key: str) -> np.ndarray:
        if key in self._ema_keys:
            return _values(self._ema(index))
        entry, table = self._executor.plan.entries[index], self._executor.state.arrays[index]
        return joined(entry, key, functools.partial(decoded, table, _numpy))

    def write(self, transfer: Transfer) -> None:
        executor = self._executor
        for index in range(len(self._params)):
            self._write_parameter(index, transfer)
        run = {key: spec.fill for key, spec in run_state(self.recipe).items()} | transfer.run
        state = executor.state
        variables = [state.counts, *state.counters, *map(state.run.get, run)]
        values = [transfer.counts, *transfer.counters, *run.values()]
        for variable, value in zip(variables, values, strict=True):
            backend.restore(variable, np.array(value))
        self._finish(transfer, transfer.counters.step + transfer.counters.skipped)
        executor.loaded()

    def _write_parameter(self, index: int, transfer: Transfer) -> None:
        entry, table = self._executor.plan.entries[index], self._executor.state.arrays[index]
        param, unwritten = self._params[index], {*entry.state}
        for key, x in transfer.arrays(index):
            if key in self._ema_keys:
                backend.restore(self._ema(index), x)
                continue
            for block_key, block in in_blocks(entry, key, x):
                new = encoded(block_key, block, entry.state, lambda: _numpy(param))
                for name, codes in new.items():
                    backend.restore(table[name], codes)
                unwritten -= new.keys()
        for key in unwritten:
            first = _state.first_value(backend.xp, entry.state[key], param, entry.view)
            backend.restore(table[key], first)


class NativeHolder(Holder):
    """One of Keras' own optimisers, which has one count for all its variables."""

    def __init__(self, optimizer: Any, model: keras.Layer | None, hints: Hints) -> None:
        self._kind = native.of_keras(optimizer)
        variables = _hooks.attribute(optimizer, "_trainable_variables")
        trained = list({optimizer._var_key(x): x for x in variables if is_trained(x)}.values())
        super().__init__(optimizer, trained, model, hints)
        self._parameters = Survey(hints, model).describe(trained, optimizer._var_key)

    def records(self, step: int) -> list[Record]:
        rest = {"count": step, "rate": self._rate(step)}
        records = [self._kind.record(x, *self._ema_keys, **rest) for x in self._parameters]
        return renumbered(records, self._model)

    def contents(self) -> Contents:
        step = self._steps()
        counters = Counters(step=step, lr=self._rate(max(step - 1, 0)))
        return Contents("keras", None, counters, {}, self.records(step))

    def read(self, index: int, key: str) -> np.ndarray:
        return self._signed(key, _values(self._variable(index, key)))

    def write(self, transfer: Transfer) -> None:
        steps = transfer.counters.step
        if self._kind.corrects_bias:
            names = (parameter.name for parameter in self._parameters)
            steps = native.one_count(dict(zip(names, transfer.counts, strict=True)), steps)
        for index in range(len(self._params)):
            for key, x in transfer.arrays(index):
                backend.restore(self._variable(index, key), self._signed(key, x))
            for key in self._kind.slots.keys() - transfer.keys(index):
                _zero(self._variable(index, key))
        self._finish(transfer, steps)

    def _signed(self, key: str, x: np.ndarray) -> np.ndarray:
        return x if key == AVERAGE or self._kind.sign == 1 else -x

    def _variable(self, index: int, key: str) -> Variable:
        return self._ema(index) if key == AVERAGE else self._of(index, self._kind.slots[key])

    def _rate(self, step: int) -> float:
        """Under accumulation a schedule counts micro-steps, and a step is taken on its last."""
        rate = _hooks.attribute(self._optimizer, "_learning_rate")
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            return float(_numpy(rate((step + 1) * self._accumulation - 1)))
        return float(_numpy(self._optimizer.learning_rate))


def _numpy(x: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(x))


def _values(variable: Variable) -> np.ndarray:
    return _numpy(variable).astype(work_dtype(narrow.dtype_of(variable)), copy=False)


def _zero(variable: Variable) -> None:
    backend.restore(variable, np.zeros(variable.shape, "float32"))
