"""A callback that has `fit` validate the averaged weights."""

import functools
from typing import Any

import keras

from talweg._warnings import warn
from talweg.engine.averages import none_kept
from talweg.keras._optimizer import find_optimizer


class Averaged(keras.callbacks.Callback):
    """Has `fit` validate the averaged weights. Training and checkpoints keep the others.

    Outside `fit`, use `with optimizer.averaged():`.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> recipe = tw.Recipe(tw.SGD(lr=0.01), average=tw.Average(decay=0.99))
        >>> model.compile(tw.keras.Optimizer(recipe, model=model), loss="mse")
        >>> x, y = np.ones((8, 4)), np.ones(8)
        >>> run = model.fit(x, y, validation_split=0.5, callbacks=[tw.keras.Averaged()], verbose=0)
        >>> list(run.history)
        ['loss', 'val_loss']
    """

    model: Any

    def on_train_begin(self, logs: Any = None) -> None:
        """Wrap the model's `evaluate` in the swap, so that the weights come back after an error.

        Swapping in `on_test_begin` would not do, since no callback hears of an error or of Ctrl-C.
        """
        if not find_optimizer(self.model).recipe.averages:
            raise none_kept()  # now, and not after an epoch
        vars(self.model)["evaluate"] = functools.partial(self._evaluate, self.model)

    def on_train_end(self, logs: Any = None) -> None:
        vars(self.model).pop("evaluate", None)

    def on_test_begin(self, logs: Any = None) -> None:
        if not find_optimizer(self.model)._swapped:
            raise ValueError(
                "the callback Averaged serves fit. Call evaluate and predict inside "
                "`with model.optimizer.averaged():`"
            )

    on_predict_begin = on_test_begin

    def _evaluate(self, model: keras.Model, *arguments: Any, **options: Any) -> Any:
        evaluate = functools.partial(type(model).evaluate, model, *arguments, **options)
        callbacks = getattr(options.get("callbacks"), "callbacks", ())
        if self not in callbacks:  # it is not this fit's validation
            return evaluate()
        if any(getattr(x, "restore_best_weights", False) for x in callbacks):
            warn(
                "restore_best_weights brings back the best epoch's weights, and not their average. "
                "Use ModelCheckpoint(save_best_only=True), whose file has the average too"
            )
        with find_optimizer(model).averaged():
            return evaluate()
