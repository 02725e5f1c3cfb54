import gc
import os
import signal

# Compiling is most of what JAX and TensorFlow cost here. XLA's own rewrites, which can change the
# numbers, stay on; only the tuning of its machine code is left out. A slice of test_grid.py
# has it on.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)

# A process that was started in the background ignores Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """With three frameworks imported, each full pass of the collector takes most of a second."""
    gc.freeze()
    gc.set_threshold(20_000)
