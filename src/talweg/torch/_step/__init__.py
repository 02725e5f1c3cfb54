"""The in-place executor, which torch's optimiser and Keras on torch both call."""
