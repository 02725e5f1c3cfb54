"""Checks a rule of your own as talweg checks its own."""

from talweg.testing._check import check_rule

__all__ = ["check_rule"]
