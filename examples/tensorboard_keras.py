"""Log talweg's statistics and diagnostics to TensorBoard from `fit`, on any backend.

Then look at them with `tensorboard --logdir runs`.
"""

from contextlib import closing

import keras
from sklearn.datasets import load_digits
from tensorboard.summary import Writer

import talweg as tw

RECIPE = tw.Recipe(tw.Muon(lr=1e-2), tw.schedules.Cosine(steps=40, warmup=4), tw.Clip(norm=1.0))


def fit(folder, steps=40):
    images, labels = load_digits(return_X_y=True)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(32, "relu")])
    model.add(keras.layers.Dense(10, "softmax"))
    optimizer = tw.keras.Optimizer(RECIPE, model=model, diagnostics=True)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    with closing(Writer(folder)) as writer:
        monitor = tw.keras.Monitor(writer.add_scalar, every=1)
        model.fit(images / 16, labels, batch_size=32, steps_per_epoch=steps, callbacks=[monitor])
    return optimizer


if __name__ == "__main__":
    fit("runs/keras")
