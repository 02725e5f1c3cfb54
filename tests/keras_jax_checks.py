"""What only Keras on JAX has. The process has three devices."""

import jax
import keras
import keras_models as km
import numpy as np
import pytest

import talweg as tw


def data_parallel(replicas):
    return keras.distribution.DataParallel(devices=jax.devices()[:replicas]).scope()


def check_data_parallel_gives_the_result_of_one_device_for_every_rule(folder):
    with jax.enable_x64(True), km.policy("float64"):
        data, recipe = km.batches(6), km.recipe()
        with data_parallel(2):
            fitted = km.model(optimizer=tw.keras.Optimizer(recipe))
            km.fit(fitted, data)
        with data_parallel(3):
            stepped = km.model()
            step = tw.keras.train_step(km.mse, stepped, tw.keras.Optimizer(recipe))
            for batch in data:
                step(batch)
        for replicas, model in ((2, fitted), (3, stepped)):
            km.assert_trained(model, km.expected(recipe, data), 1e-6)
            assert len(model.weights[0].value.sharding.device_set) == replicas


def check_clipping_by_replica_is_refused_under_data_parallel(folder):
    recipe = tw.Recipe(tw.SGD(), clip=tw.Clip(per_replica=True))
    data = km.batches(1, ["sgd"])
    with data_parallel(2):
        model = km.model(["sgd"], tw.keras.Optimizer(recipe))
        with pytest.raises(ValueError, match="already reduced"):
            tw.keras.train_step(km.mse, model, model.optimizer)(data[0])
        with pytest.raises(ValueError, match="already reduced"):
            km.fit(model, data)
    km.assert_identical(model.get_weights(), km.model(["sgd"]).get_weights())


def check_stats_can_be_read_in_the_middle_of_an_epoch(folder):
    model, seen = km.model(["sgd"], tw.keras.Optimizer(tw.SGD())), []

    def look(batch, logs):
        with pytest.raises(RuntimeError, match=r"talweg\.keras\.stats\(model\)"):
            model.optimizer.stats()
        seen.append(tw.keras.stats(model)["step"])

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=look)
    km.fit(model, km.batches(3, ["sgd"]), callbacks=[callback])
    np.testing.assert_array_equal(seen, [1, 2, 3])
