"""Rules that use the parts of the state's schema that no built-in rule needs."""

from dataclasses import dataclass

import numpy as np

import talweg as tw
from talweg.rules import Rate, Scalars, Slot


@dataclass(frozen=True)
class DoG(tw.Rule, abstract=True):
    """Distance over gradients (Ivgi et al., arXiv 2302.12022): θ ← θ − lr·r·g/√Σ‖g‖².

    r is the furthest that all the weights together have been from their start.
    """

    lr: Rate = 1.0
    weight_decay: Rate = 0.0

    def slots(self, shape):
        return {"start": Slot(shape, "param")}

    def run_slots(self):
        return {"distance": 0.5, "squares": 0.0, "rate": 0.0}

    def summands(self, xp, grad, param, state, c):
        return {"distance": (param - state["start"]) ** 2, "squares": grad * grad}

    def advance_run(self, xp, sums, c):
        distance = xp.maximum(c.distance, xp.sqrt(sums["distance"]))
        squares = c.squares + sums["squares"]
        return {"distance": distance, "squares": squares, "rate": distance / xp.sqrt(squares)}

    def scalars(self, xp, step):
        return Scalars(lr=self.at(xp, step).lr)

    def update(self, xp, grad, param, state, c):
        return -c.lr * c.rate * grad, {}


def dog_by_hand(params, grads):
    now, distance, squares = dict(params), 0.5, 0.0
    for grad in grads:
        distance = max(distance, sum(np.sum((now[k] - params[k]) ** 2) for k in grad) ** 0.5)
        squares += sum(np.sum(x**2) for x in grad.values())
        now |= {k: now[k] - distance / squares**0.5 * x for k, x in grad.items()}
    return now


@dataclass(frozen=True)
class Anchored(tw.Shampoo, abstract=True):
    """Takes each block halfway back to its start, and then a step of 1 over the weights' rms."""

    def slots(self, shape):
        return super().slots(shape) | {"start": Slot(shape, "param")}

    def run_slots(self):
        return {"squares": 0.0, "size": 0.0, "rate": 0.0}

    def summands(self, xp, grad, param, state, c):
        return {"squares": param * param, "size": 0 * param + 1}

    def advance_run(self, xp, sums, c):
        return {"rate": xp.sqrt(sums["size"] / sums["squares"])}

    def update(self, xp, grad, param, state, c):
        return (state["start"] - param) / 2 - c.rate * grad, {}
