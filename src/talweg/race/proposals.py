"""Which hyper-parameters to try next, by Optuna's Gaussian process."""

import math
import statistics
import warnings
from collections.abc import Sequence

import optuna
from optuna.distributions import FloatDistribution

from talweg.race.hyperparameters import Hyperparameters

Place = dict[str, float]

_LEAST_MOMENTUM = 0.01  # Nesterov's forms refuse 0
# Decay is searched as what it takes from a weight in one step, lr·λ, which has much the same best
# value at any rate. Its scale is linear below the first of these, and so it reaches 0.
_SLIGHT_SHRINK, _MOST_SHRINK = 1e-4, 0.03
_BOUNDS = {
    "lr": (-math.inf, math.inf),
    "momentum": (math.log(1 - 0.99), math.log(1 - _LEAST_MOMENTUM)),
    "beta2": (math.log(1 - 0.9995), math.log(1 - 0.7)),
    "weight_decay": (0.0, math.asinh(_MOST_SHRINK / _SLIGHT_SHRINK)),
}
_REACH = {"lr": 1.2, "momentum": 1.2, "beta2": 3.0, "weight_decay": 3.0}
_UNTRIED_REACH = 1.5 * math.log(10)
_NARROWING = 0.97


def propose(
    tried: Sequence[tuple[Hyperparameters, float]], pending: Sequence[Hyperparameters], seed: int
) -> Hyperparameters:
    """The most promising setting, given the loss of each one `tried`: infinite if it diverged.

    The model is fitted afresh, so that the region and the scale of losses can follow the results.
    Settings that other workers are trying count as mediocre, which keeps them apart.
    """
    places = [_place(x) for x in (*(setting for setting, _ in tried), *pending)]
    scores = _scores([loss for _, loss in tried])
    scores += [statistics.median(scores or [0])] * len(pending)
    region = _trust_region(places, scores)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=2)
    study = optuna.create_study(sampler=sampler)
    for place, score in zip(places, scores, strict=True):
        params = {key: min(max(place[key], x.low), x.high) for key, x in region.items()}
        study.add_trial(optuna.create_trial(params=params, distributions={**region}, value=score))
    return _setting(study.ask({**region}).params)


def within_bounds(setting: Hyperparameters) -> Hyperparameters:
    """The nearest setting that every rule accepts."""
    if setting.momentum is None:
        return setting
    return setting._replace(momentum=max(setting.momentum, _LEAST_MOMENTUM))


def _scores(losses: Sequence[float]) -> list[float]:
    """The logarithm of the gap to the best, so that a bad run does not flatten the good ones.

    A run that diverged is a little worse than the worst.
    """
    finite = sorted(loss for loss in losses if loss < math.inf) or [0.0]
    gaps = [loss - finite[0] for loss in finite if loss > finite[0]] or [1.0]
    unit = gaps[len(gaps) // 4]
    return [math.log1p(min(loss - finite[0], 2 * gaps[-1]) / unit) for loss in losses]


def _trust_region(places: Sequence[Place], scores: Sequence[float]) -> dict[str, FloatDistribution]:
    """A box around the best setting, which shrinks as the trials go on.

    Over the whole space, a Gaussian process spends most of a small budget in the corners. Trials
    outside the box count as on its wall. The rate has no bounds: where none has been tried, the
    box reaches a decade and a half, so that the first ones span three decades.
    """
    rates = [place.get("lr", 0) for place in places]
    best = places[min(range(len(places)), key=lambda i: (scores[i], rates[i]))]
    size, region = max(_NARROWING ** len(places), 0.25), {}
    for key, centre in best.items():
        low, high = _BOUNDS[key]
        centre, reach = min(max(centre, low), high), size * _REACH[key]
        below = _UNTRIED_REACH if key == "lr" and centre == min(rates) else reach
        above = _UNTRIED_REACH if key == "lr" and centre == max(rates) else reach
        region[key] = FloatDistribution(max(centre - below, low), min(centre + above, high))
    return region


def _place(setting: Hyperparameters) -> Place:
    """A setting's coordinates in the search, on scales where like distances matter alike."""
    lr, momentum, beta2, decay = setting
    betas = {"momentum": momentum, "beta2": beta2}
    place = {key: math.log(max(1 - x, 1e-9)) for key, x in betas.items() if x is not None}
    if lr:
        place["lr"] = math.log(lr)
    if lr and decay is not None:
        place["weight_decay"] = math.asinh(lr * decay / _SLIGHT_SHRINK)
    return place


def _setting(place: Place) -> Hyperparameters:
    """The inverse of `_place`, rounded to what a person would write."""
    values = {key: round(1 - math.exp(place[key]), 4) for key in {"momentum", "beta2"} & {*place}}
    if "lr" in place:
        values["lr"] = float(f"{math.exp(place['lr']):.3g}")
    if "weight_decay" in place:
        shrink = _SLIGHT_SHRINK * math.sinh(place["weight_decay"])
        values["weight_decay"] = float(f"{shrink / values['lr']:.2g}")
    return Hyperparameters(**values)
