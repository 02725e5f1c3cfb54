"""Turns a kernel's source into machine code, through a cache on disk.

Numba's own cache needs Numba imported, and trusts its files. Ours holds plain object code behind a
checksum, so a warm start takes milliseconds, and a damaged file is compiled again.
"""

import functools
import hashlib
import importlib.util
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from talweg.torch._kernels.trace import Unfusable

_loaded: list[object] = []  # machine code lives only as long as the object that loaded it


@functools.cache
def load(source: str) -> int:
    """The address of the function that `source` defines."""
    try:
        if importlib.util.find_spec("numba") is None:
            raise Unfusable("Numba is not installed")
        if re.search(r"_float16\(", source) and _machine_features().get("f16c") is False:
            raise Unfusable("this processor cannot convert float16")
        key = _key(source)
        name, path = f"talweg_{key}", _folder() / f"{key}.kernel"
        code = _read(path)
        if code is None:
            _write(path, code := _compile(source, name))
        return _link(code, name)
    except Unfusable:
        raise
    except Exception as error:  # a broken install must cost speed, not the run
        reason = str(error).strip().partition("\n")[0]
        raise Unfusable(f"Numba cannot be used: {reason}") from error


def _link(code: bytes, name: str) -> int:
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not (address := engine.get_function_address(name)):
        raise Unfusable("Numba cannot be used: the kernel could not be linked")
    _loaded.append(engine)
    return address


def _compile(source: str, name: str) -> bytes:
    from talweg.torch._kernels.intrinsics import compile_kernel

    function = compile_kernel(source)
    module = _llvm().parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name).name = name
    for other in module.functions:
        # Nothing of Numba's will be there to link against when the code comes from the cache.
        if other.is_declaration and not other.name.startswith("llvm."):
            raise Unfusable(f"Numba left a call to {other.name} in the kernel")
    return _machine().emit_object(module)


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def _machine_features() -> Any:
    return _llvm().get_host_cpu_features()


def _machine() -> Any:
    llvm = _llvm()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = _machine_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=3, jit=True)


def _key(source: str) -> str:
    """A kernel's name in the cache. It covers all that the code depends on, the machine too."""
    llvm = _llvm()
    machine = (llvm.get_process_triple(), llvm.get_host_cpu_name(), _machine_features().flatten())
    files = (Path(__file__).with_name(name) for name in ("intrinsics.py", "blas.py"))
    intrinsics = b"".join(map(Path.read_bytes, files))
    everything = repr((source, machine, llvm.llvm_version_info)).encode() + intrinsics
    return hashlib.sha256(everything).hexdigest()[:32]


def _folder() -> Path:
    if chosen := os.environ.get("TALWEG_CACHE_DIR"):
        return Path(chosen)
    if shared_with_numba := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(shared_with_numba, "talweg")
    home = os.path.expanduser("~/.cache")  # noqa: PTH111 (Path raises if there is no home)
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "talweg")


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _checksum(path, content[32:]):
            return content[32:]
    return None


def _write(path: Path, code: bytes) -> None:
    """Cache a kernel in one move, since other processes share the folder. Errors are ignored."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
