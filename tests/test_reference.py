"""The numbers of each rule's original implementation, in every framework."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import COMPILED, error, run

import talweg as tw

CASES = json.loads((Path(__file__).parent / "reference/rules.json").read_text())


@pytest.mark.parametrize("path", ["numpy", "torch-eager", *COMPILED])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["rule"]["name"])
@pytest.mark.sampled
def test_rule_gives_the_original_numbers(case, path):
    params = {"w": np.array(case["param"])}
    grads = [{"w": np.array(grad)} for grad in case["grads"]]
    result = run(path, tw.Rule.from_dict(case["rule"]), params, grads, "float64")
    assert error(result, {"w": np.array(case["expected"])}, params) < case["tolerance"]
