import os

# Compiling is most of what JAX and TensorFlow cost here. XLA's own rewrites, which can change the
# numbers, stay on; only the tuning of its machine code is left out.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
