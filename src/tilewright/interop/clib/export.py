"""Compiles and links the library, and writes it with the files that builds need to find it."""

from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path, PurePath

import tilewright
from tilewright.backends.cpu import native, walker
from tilewright.backends.cpu.builder import Module
from tilewright.backends.cpu.isa import Isa, allowed, portable
from tilewright.interop.clib import blas, destination, kernels, libc, status
from tilewright.interop.clib.linker import Linker
from tilewright.interop.clib.products import Products
from tilewright.interop.clib.runtime import Entry, Runtime
from tilewright.progress import Progress, silent

SONAME = "libtilewright.so.0"  # its number goes up when built programs would break
_LIBRARY, _LINK = f"lib/{SONAME}", "lib/libtilewright.so"
# Each is in `files`, under its own name.
_TEXTS = (
    "include/tilewright.h",
    "include/tilewright.hpp",
    "lib/pkgconfig/tilewright.pc",
    "lib/cmake/tilewright/tilewright-config.cmake",
    "lib/cmake/tilewright/tilewright-config-version.cmake",
)


def export_blas(folder: Path, progress: Progress = silent) -> list[Path]:
    """Write the library under `folder`, and return the paths of its files."""
    linker = Linker()
    destination.prepare(folder, (_LIBRARY, _LINK, *_TEXTS))
    runtime = Runtime(instruction_sets(linker.architecture))
    library = linker.shared_library(SONAME, _objects(runtime, progress), _entries(runtime))
    files: dict[str, bytes | PurePath] = {_LIBRARY: library, _LINK: PurePath(SONAME)}
    files |= {name: _text(PurePath(name).name) for name in _TEXTS}
    destination.publish(folder, files)
    return [folder / name for name in files]


def instruction_sets(architecture: str) -> tuple[Isa, ...]:
    """Those that may be chosen unasked, best first."""
    extended = (isa for isa in allowed("") if isa.features and isa.architecture == architecture)
    return *extended, portable(architecture)


def _entries(runtime: Runtime) -> dict[str, Entry]:
    return {
        **blas.entries(runtime),
        **Products(runtime).entries(),
        **runtime.entries(),
        "tilewright_status_string": Entry("int32", status.describe),
        "tilewright_version": Entry("", lambda k: libc.text(k, tilewright.__version__)),
    }


def _objects(runtime: Runtime, progress: Progress) -> dict[str, bytes]:
    """LLVM sets target features for a whole object, so each instruction set has its own."""

    def emit_entries(module: Module) -> None:
        runtime.emit(module)
        for name, entry in _entries(runtime).items():
            module.define(name, *entry)

    baseline, emit_kernels = runtime.isas[-1], partial(kernels.emit_kernels, runtime.isas)
    sources: dict[str, tuple[Isa, Callable[[Module], None]]] = {
        "entries": (baseline, emit_entries),
        "walker": (baseline, walker.emit_walker),
        **{isa.name: (isa, emit_kernels) for isa in runtime.isas},
    }
    stage, objects = f"Compiling for {', '.join(isa.name for isa in runtime.isas)}", {}
    for done, (name, (isa, emit)) in enumerate(sources.items()):
        progress(stage, done, len(sources))
        objects[name] = native.cached_object(("C library", name), isa, emit)
    progress(stage, len(sources), len(sources))
    return objects


def _text(name: str) -> bytes:
    template = resources.files(__package__).joinpath("files", name).read_text()
    filled = template.replace("@VERSION@", tilewright.__version__).replace("@SONAME@", SONAME)
    return filled.encode()
