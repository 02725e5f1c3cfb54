"""Reads the state that a `tf.train.Checkpoint` saved in format 1.

Such a checkpoint has the optimiser's variables by position, as a list called "_variables", and
TensorFlow would pour them into today's variables, whose positions differ. So today's list is saved
under another name, and the old name leads to a reader that upgrades what it finds.
"""

import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from talweg.engine import format1
from talweg.keras import _hooks
from talweg.keras._state import HEAD, flatten

_Trackable: Any = tf.__internal__.tracking.Trackable
_OLD_NAME, _VALUE = "_variables", "VARIABLE_VALUE"


def prepare(optimizer: Any) -> None:
    """Give a new optimiser's list of variables its name in checkpoints, and add the reader."""
    optimizer._track_trackable(_hooks.attribute(optimizer, "_variables"), "state")
    optimizer._track_trackable(_Reader(optimizer), _OLD_NAME, overwrite=True)


def finish_restoring(optimizer: Any) -> None:
    """Upgrade what was restored before the optimiser was built."""
    optimizer._lookup_dependency(_OLD_NAME).upgrade()


class _Reader(_Trackable):
    """Collects the arrays of an old checkpoint, and upgrades them once the optimiser is built.

    It has no children to restore them into, so TensorFlow puts them aside for later.
    """

    def __init__(self, optimizer: Any) -> None:
        self._maybe_initialize_trackable()
        self._optimizer, self._version = weakref.ref(optimizer), _Version(self)

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._version if name == str(HEAD) else None

    def upgrade(self) -> None:
        optimizer, aside = self._optimizer(), self._deferred_dependencies
        if optimizer is None or not optimizer.built or not aside:
            return
        executor, variables = optimizer._built(), optimizer._saved_variables()
        # Keras' own variables have other names too, by which they may have been restored already.
        theirs = variables[HEAD + len(flatten(executor.plan, executor.state)) :]
        arrays = dict(enumerate([*variables[:HEAD], np.array(1)]))
        arrays |= enumerate(theirs, HEAD + len(format1.keys(optimizer._format1_plan())))
        for name in list(aside):
            position = aside.pop(name)[-1]
            position.checkpoint.matched_proto_ids.add(position.proto_id)
            if int(name) > HEAD:
                arrays[int(name)] = position.value_tensors()[_VALUE]
        optimizer.set_weights([arrays[index] for index in sorted(arrays)])


class _Version(_Trackable):
    """Stands for the old list's version number, and starts the upgrade when it is restored.

    By then, TensorFlow has put the other arrays aside.
    """

    def __init__(self, reader: _Reader) -> None:
        self._reader = reader

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {_VALUE: tf.constant(1, tf.int64)}

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        with tf.init_scope():
            self._reader.upgrade()
