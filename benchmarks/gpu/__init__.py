"""`make gpu`: the CUDA tests, `talweg doctor`, and steps on the shapes of real models."""
