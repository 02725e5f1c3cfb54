"""The step inside the backward pass, which frees gradients soon after they arrive."""
