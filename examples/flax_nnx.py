"""Fit a curve with a Flax NNX model, under Muon and with half of the hidden weights pruned."""

import jax.numpy as jnp
from flax import nnx

import talweg as tw

STEPS = 300


def main():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(1, 32, rngs=rngs),
        nnx.tanh,
        nnx.Linear(32, 32, rngs=rngs),
        nnx.tanh,
        nnx.Linear(32, 1, rngs=rngs),
    )
    recipe = tw.Recipe(
        tw.Muon(lr=0.03, momentum=0.9),
        schedule=tw.schedules.Cosine(STEPS, warmup=10),
        clip=tw.Clip(norm=1.0),
        prune=tw.Prune(tw.schedules.SparsityRamp(final=0.5, begin=50, end=200), every=10),
    )
    optimizer = nnx.Optimizer(model, tw.jax.optimizer(recipe), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    x = jnp.linspace(-2, 2, 128)[:, None]
    for _ in range(STEPS):
        loss = step(model, optimizer, x, jnp.sin(2 * x))

    print(tw.jax.explain(recipe, nnx.state(model, nnx.Param), optimizer.opt_state))
    return float(loss), tw.jax.stats(optimizer.opt_state)


if __name__ == "__main__":
    print(*main(), sep="\n")
