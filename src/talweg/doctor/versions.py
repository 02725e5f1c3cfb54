"""What is installed, read from the packages' metadata so that a broken one is listed too."""

import os
import platform
import textwrap

import talweg

_PACKAGES = (
    *("numpy", "scipy", "torch", "numba", "llvmlite", "triton"),
    *("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu", "optax", "flax"),
    *("keras", "tensorflow", "tensorflow-cpu", "tensorflow-metal", "tf-nightly"),
)
# The variables that change which devices are seen, or how a step runs on them.
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("TRITON_INTERPRET", "NUMBA_DISABLE_JIT", "OMP_NUM_THREADS"),
    *("JAX_PLATFORMS", "JAX_ENABLE_X64", "XLA_FLAGS", "KERAS_BACKEND"),
)


def describe() -> str:
    from importlib import metadata  # slow to load, and the other commands have no use for it

    found = [
        f"{name}=={package.version}"
        for name in _PACKAGES
        for package in list(metadata.distributions(name=name))[:1]
    ]
    facts = {
        "talweg": talweg.__version__,
        "Python": f"{platform.python_version()} ({platform.python_implementation()})",
        "platform": f"{platform.platform()}, {os.cpu_count()} cores",
        "packages": " ".join(found),
        "variables": " ".join(f"{x}={os.environ[x]}" for x in _VARIABLES if x in os.environ),
    }
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 11, break_on_hyphens=False)
    return "\n".join(wrapper.fill(f"{name:<11}{fact}") for name, fact in facts.items() if fact)
