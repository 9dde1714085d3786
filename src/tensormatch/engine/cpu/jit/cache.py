"""Keeps compiled kernels on disk as machine code, and links them into a process.

Linking takes only llvmlite, which loads in a tenth of the time that Numba and its own cache need.
"""

import gzip
import os
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tensormatch import __version__
from tensormatch.engine.plan import Traits

_SYMBOL = "tensormatch_kernel"
_linked: list[Any] = []
"""A function's memory lasts only as long as the engine that linked it."""


def address_of(traits: Traits, method: str, compile: bool) -> int | None:
    """Where a kernel starts, once it is read from the cache or else, if ``compile``, built."""
    name = "-".join(map(str, (method, *traits, f"{_version():08x}.o.gz")))
    code = _read(name) or (_built(traits, method, name) if compile else None)
    if not code:
        return None
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _linked.append(engine)
    return engine.get_function_address(_SYMBOL)


def _read(name: str) -> bytes | None:
    try:  # The checksum of gzip keeps damaged code from running.
        return gzip.decompress(_path(name).read_bytes())
    except (OSError, RuntimeError, EOFError, zlib.error):
        return None


def _built(traits: Traits, method: str, name: str) -> bytes | None:
    from tensormatch.engine.cpu.jit.compiler import compiled

    if (kernel := compiled(traits, method)) is None:
        return None
    text, function = kernel
    module = llvm.parse_assembly(text)
    module.get_function(function).name = _SYMBOL
    code = _machine().emit_object(module)
    # Unoptimized code calls into Numba, which the next process would not have loaded.
    if all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration):
        with suppress(OSError, RuntimeError):
            _path(name).parent.mkdir(parents=True, exist_ok=True)
            _path(name).write_bytes(gzip.compress(code))
    return code


def _path(name: str) -> Path:
    """Raises `RuntimeError` for a user without a home."""
    given = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(given or "~/.cache", "tensormatch", name).expanduser()


@cache
def _version() -> int:
    """A checksum of all that shapes the code: our sources, LLVM, the processor and the settings."""
    here = Path(__file__).parents[2]
    sources = [*sorted(here.rglob("*.py")), *here.parent.glob("core/dtypes.py")]
    names = sorted(name for name in os.environ if name.startswith("NUMBA_") and "CACHE" not in name)
    settings = [(name, os.environ[name]) for name in names]
    target = llvm.get_process_triple(), _processor(), object.__basicsize__
    facts = ascii((__version__, llvmlite.__version__, target, settings)).encode()
    return zlib.crc32(b"".join([facts, *map(Path.read_bytes, sources)]))


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, jit=True)
