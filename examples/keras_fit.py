"""Train, prune, save and load a Keras model on scikit-learn's digits, on any backend."""

from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import talweg as tw

RECIPE = tw.Recipe(
    tw.Muon(lr=0.02),
    schedule=tw.schedules.Cosine(steps=300, warmup=20),
    clip=tw.Clip(norm=1.0),
    prune=tw.Prune(tw.schedules.SparsityRamp(final=0.75, begin=40, end=200), every=20),
)


def main(file: Path = Path("digits.keras")) -> tuple[float, dict]:
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(images / 16, labels, train_size=1500, random_state=0)

    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((64,)), dense(128, "relu"), dense(10, "softmax")])
    optimizer = tw.keras.Optimizer(RECIPE, model=model)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(x, y, batch_size=50, epochs=10, verbose=2)
    model.save(file)

    model = keras.saving.load_model(file)  # with its moments, its masks and its step
    print(model.optimizer.explain())
    return model.evaluate(test_x, test_y, verbose=0)[1], model.optimizer.stats()


if __name__ == "__main__":
    print("accuracy {:.1%}\n{}".format(*main()))
