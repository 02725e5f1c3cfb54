"""`talweg doctor`, which needs only NumPy and loads no framework into its own process."""

import argparse
import io
import math
import sys
import textwrap
from collections.abc import Sequence

from talweg.doctor import processes, versions
from talweg.doctor.frameworks import FRAMEWORKS

SUMMARY = "Print the versions and devices found, and check a few steps on each against NumPy."


def run(arguments: Sequence[str]) -> int:
    """Print the report, and return the exit status."""
    options = _parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a traceback may hold any character
    print(versions.describe(), flush=True)
    failed = []
    for outcome in processes.check_all(options.only or list(FRAMEWORKS), options.time_limit):
        print(f"\n{outcome.framework}\n{textwrap.indent(outcome.text, '  ')}", flush=True)
        if outcome.failed:
            failed.append(outcome.framework)
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nNo check failed.")
    return 1 if failed else 0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="talweg doctor", description=SUMMARY)
    parser.add_argument(
        "--only", nargs="+", choices=FRAMEWORKS, help="check these frameworks, and no others"
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=50,
        metavar="SECONDS",
        help="how long a framework may take before it counts as hung (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    if not 0 < options.time_limit < math.inf:
        parser.error(f"--time-limit must be a positive number, got {options.time_limit:g}")
    return options
