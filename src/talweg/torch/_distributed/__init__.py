"""Which rank holds and updates what, and the collectives among the ranks."""
