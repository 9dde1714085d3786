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

from tensormatch.engine.plan import Traits

_SOURCES = "numba_*.py", "rules.py", "plan.py", "porting.py", "machine_code.py", "../core/dtypes.py"
_SYMBOL = "tensormatch_kernel"
_linked: list[Any] = []
"""A function's memory lasts only as long as the engine that linked it."""


def address_of(traits: Traits, method: str, compile: bool) -> int | None:
    """Where a kernel starts, once it is read from the cache or else, if ``compile``, built."""
    path = _folder() / "-".join(map(str, (method, *traits, f"{_version():08x}.o.gz")))
    try:
        code = gzip.decompress(path.read_bytes())  # Its checksum keeps damaged code from running.
    except (OSError, EOFError, zlib.error):
        code = b""
    if not code and not (compile and (code := _built(traits, method, path))):
        return None
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _linked.append(engine)
    return engine.get_function_address(_SYMBOL)


def _built(traits: Traits, method: str, path: Path) -> bytes:
    from tensormatch.engine.numba_compiler import compiled

    text, name = compiled(traits, method)
    module = llvm.parse_assembly(text)
    module.get_function(name).name = _SYMBOL
    code = _machine().emit_object(module)
    # Unoptimised code calls into Numba, which the next process would not have loaded.
    if all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration):
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(code))
    return code


def _folder() -> Path:
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(home), "tensormatch")


@cache
def _version() -> int:
    """A checksum of all that shapes the code: our sources, LLVM, the processor and the settings."""
    here = Path(__file__).parent
    sources = [path.read_bytes() for pattern in _SOURCES for path in sorted(here.glob(pattern))]
    settings = [
        item
        for item in sorted(os.environ.items())
        if item[0].startswith("NUMBA_") and "CACHE" not in item[0]
    ]
    facts = (
        llvmlite.__version__,
        object.__basicsize__,
        llvm.get_process_triple(),
        _processor(),
        settings,
    )
    return zlib.crc32(b"".join(sources) + ascii(facts).encode())


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, jit=True)
