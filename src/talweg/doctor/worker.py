"""Checks one framework in this process: `python -m talweg.doctor.worker FRAMEWORK SECONDS`."""

import faulthandler
import itertools
import sys
import time
import traceback

from talweg.doctor.frameworks import FRAMEWORKS, Framework
from talweg.doctor.problem import RECIPES, Problem
from talweg.doctor.processes import REPORTED_FAILURE
from talweg.recipe import Recipe


def check_framework(name: str, seconds: float) -> bool:
    """Print the devices and a line for each check, and return whether all of them passed."""
    late = time.monotonic() + 0.7 * seconds
    try:
        framework = FRAMEWORKS[name]()
    except ModuleNotFoundError as error:
        print(f"not checked: {error}")
        return True
    devices, passed = framework.devices(), True
    for device, description in devices.items():
        print(f"{device}: {description}")
    # The CPU is listed first and checked last, since a user with a card trains there.
    for index, (device, title) in enumerate(itertools.product(reversed(devices), RECIPES)):
        # Written first, so that the report shows which check a crash or a hang was in.
        print(f"{title:<15}{device:<8}", end=" ")
        if index and time.monotonic() > late:  # a busy machine, or one with many cards
            print("not checked: too little time was left; raise --time-limit")
        else:
            passed &= check_recipe(framework, RECIPES[title], device)
    return passed


def check_recipe(framework: Framework, recipe: Recipe, device: str) -> bool:
    problem = Problem.draw()
    try:
        result, explanation = framework.train(recipe, problem, device)
    except Exception as failure:
        _report(failure)
        return False
    precisions = {row.precision for row in explanation} - {""}
    error, allowed = problem.error(recipe, result), 1e-2 if "half" in precisions else 1e-3
    passed = error <= allowed  # which is false for NaN
    notes = sorted({row.path for row in explanation}) + [f"{x} products" for x in precisions]
    verdict = "ok" if passed else "MISMATCH"
    print(f"{verdict:<9} error {error:.1e} (limit {allowed:.0e})  {', '.join(notes)}")
    return passed


def _report(failure: Exception) -> None:
    """The message, and then where the trouble began."""
    lines = traceback.format_exception(failure.__cause__ or failure, limit=-5)
    print(f"FAILED: {failure}\n", *lines, sep="", end="")


def main(name: str, seconds: float) -> int:
    # A crash or a hang then leaves a traceback behind, even from inside compiled code.
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return 0 if check_framework(name, seconds) else REPORTED_FAILURE
    except Exception as failure:
        _report(failure)
        return REPORTED_FAILURE


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], float(sys.argv[2])))
