"""Gives each variable its role and layout, from the hints, else the model, else its name."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import keras

from talweg._config import WrongType
from talweg.engine.parameters import Hints, Parameter, complete, listed
from talweg.keras._matching import match
from talweg.keras._models import describe_model
from talweg.keras._names import by_name
from talweg.keras._parameters import Variable
from talweg.keras._saving import Record
from talweg.layout import Layout


class Survey:
    """Describes the variables to train, from the user's hints, the model and their names.

    It holds the model weakly, and out of the sight of Keras, which would track and save it.

    Attributes:
        remembered: What a model has told of its matrices, which stands in for it in a config.
    """

    def __init__(self, hints: Hints, model: keras.Layer | None = None) -> None:
        if model is not None and not isinstance(model, keras.Layer):
            raise WrongType(f"Optimizer: model must be a Keras model or layer, got {model!r:.80}")
        self.hints = hints
        self.remembered: Sequence[Record] | None = None
        self._model = None if model is None else weakref.ref(model)

    @property
    def model(self) -> keras.Layer | None:
        """None if there was none, or it no longer exists."""
        return None if self._model is None else self._model()

    def describe(
        self, variables: Sequence[Variable], key: Callable[[Variable], Hashable] = id
    ) -> list[Parameter]:
        """Describe each variable, named by its path.

        A repeated path becomes "path#2", and still answers to "path". `key` tells whether two
        variables are the same.
        """
        guesses = by_name(variables)
        if self._model is not None:
            settled = self._from_model(variables, guesses, key)
        elif self.remembered is not None:
            settled = _from_records(self.remembered, guesses)
        else:
            return _numbered(complete(guesses, self.hints))
        pairs = zip(settled, complete(settled, self.hints), strict=True)
        return _numbered([unless_hinted(*pair, self.hints) for pair in pairs])

    def records(self) -> Sequence[Record] | None:
        """What the model tells now, as plain data. None if there never was one."""
        if (model := self.model) is not None:
            self._read(model)
        return self.remembered

    def _read(self, model: keras.Layer) -> list[tuple[Variable, Parameter]]:
        found = describe_model(model)
        self.remembered = [_record(p, x.trainable) for x, p in found if len(p.shape) > 1]
        return found

    def _from_model(
        self,
        variables: Sequence[Variable],
        guesses: Sequence[Parameter],
        key: Callable[[Variable], Hashable],
    ) -> list[Parameter]:
        """Describe the variables as the model does. One outside it keeps the guess by its name."""
        if (model := self.model) is None:
            raise ValueError(
                "Optimizer: the model that was given as model= no longer exists. Keep a reference "
                "to it until the optimiser is built"
            )
        found = {key(weight): parameter for weight, parameter in self._read(model)}
        if variables and found.keys().isdisjoint(map(key, variables)):
            raise ValueError(
                f"Optimizer: model= is {model.name}, which has none of the variables to train: "
                + listed([guess.name for guess in guesses])
            )
        pairs = zip(variables, guesses, strict=True)
        return [found.get(key(variable), guess) for variable, guess in pairs]


def unless_hinted(settled: Parameter, hinted: Parameter, hints: Hints) -> Parameter:
    """`settled`, but with the role or the layout of `hinted` where the user's hints give one."""
    relaid = any(settled.matches(pattern) for pattern, _ in hints.layouts)
    recast = any(settled.matches(pattern) for pattern, _ in hints.roles)
    axes = hinted if relaid else settled
    role = hinted if recast or (relaid and settled.role == "vector") else settled
    return replace(role, layout=axes.layout, doubt=axes.doubt)


def _record(parameter: Parameter, trained: bool) -> Record:
    return {
        "name": parameter.name,
        "shape": list(parameter.shape),
        "trained": trained,
        "role": parameter.role,
        "layout": parameter.layout.axes,
        "reason": parameter.reason,
        "doubt": parameter.doubt,
    }


def _from_records(records: Sequence[Record], guesses: Sequence[Parameter]) -> list[Parameter]:
    """Describe the variables from what a config remembers of the model.

    If Keras has numbered the layers anew, the matrices are found by their order.
    """
    indices = [index for index, guess in enumerate(guesses) if len(guess.shape) > 1]
    matrices = [guesses[index] for index in indices]

    def among(candidates: Sequence[Record]) -> list[Record | None]:
        places = match(candidates, matrices, None)
        found = [None if place is None else candidates[place] for place in places]
        pairs = zip(found, matrices, strict=True)
        return [x if x and tuple(x["shape"]) == matrix.shape else None for x, matrix in pairs]

    attempts = among(records), among([record for record in records if record["trained"]])
    best = min(attempts, key=lambda found: found.count(None))
    told = {index: record for index, record in zip(indices, best, strict=True) if record}
    if lost := [guesses[index].name for index in indices if index not in told]:
        warnings.warn(
            f"this optimiser's config was made with model=, and that model did not have "
            f"{listed(lost)}. They are routed by their names; make the optimiser anew with model=",
            stacklevel=2,
        )
    settled = list(guesses) if told else complete(guesses, None)
    for index, record in told.items():
        layout = Layout(settled[index].shape, record["layout"])
        fields = {key: record[key] for key in ("role", "reason", "doubt")}
        settled[index] = replace(settled[index], layout=layout, **fields)
    return settled


def _numbered(parameters: Sequence[Parameter]) -> list[Parameter]:
    numbered, seen = [], Counter[str]()
    for parameter in parameters:
        name = parameter.name
        seen[name] += 1
        names = (f"{name}#{seen[name]}", name) if seen[name] > 1 else (name,)
        numbered.append(replace(parameter, names=names))
    return numbered
