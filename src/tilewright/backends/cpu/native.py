"""From a module to machine code in this process, by way of the object cache."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from tilewright import collector, store
from tilewright.backends.cpu.builder import Module
from tilewright.backends.cpu.isa import HOST, Isa
from tilewright.backends.listening import announce
from tilewright.errors import TilewrightError

# A child that is forked while another thread is inside LLVM would find LLVM's lock held for good.
_using_llvm = threading.RLock()
os.register_at_fork(
    before=_using_llvm.acquire,
    after_in_parent=_using_llvm.release,
    after_in_child=_using_llvm.release,
)


@cache
def _triple(architecture: str) -> str:
    """Also readies LLVM's back end. Foreign ones cost start-up time, so they wait until needed."""
    if architecture == HOST:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()  # for the C library's cpuid
        return str(llvm.get_process_triple())
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return f"{architecture}-unknown-linux-gnu"


@cache  # llvmlite never frees a pass manager
def _passes() -> llvm.ModulePassManager:
    """Kernels come vectorised and unrolled, so LLVM's full pipeline would only take longer."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    return passes


def _optimize(module: Module) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    isa = module.isa
    machine = llvm.Target.from_triple(_triple(isa.architecture)).create_target_machine(
        cpu=isa.cpu,
        features=",".join(f"+{feature}" for feature in isa.features + isa.hints),
        reloc="pic",
        codemodel="small",
    )
    module.llvm.triple, module.llvm.data_layout = machine.triple, str(machine.target_data)
    # A context keeps every type and constant that it has seen, so each module gets its own.
    parsed = llvm.parse_assembly(str(module.llvm), llvm.create_context())
    parsed.verify()
    _passes().run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, parsed


def assembly(module: Module) -> str:
    machine, parsed = _optimize(module)
    return str(machine.emit_assembly(parsed))


class Library:
    """Loaded machine code, which is unloaded when this object is dropped."""

    def __init__(
        self,
        identity: object,
        isa: Isa,
        exports: Iterable[str],
        emit: Callable[[Module], None],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        """`identity` is as for `cached_object`. With None, the code is not cached.

        `imports` gives the addresses of functions in other libraries.
        """
        announce()
        code = compile_object(isa, emit) if identity is None else cached_object(identity, isa, emit)
        with _using_llvm:
            self._loaded, linker = _link(code, exports, imports or {})
        weakref.finalize(self, _unload, self._loaded, linker).atexit = False

    def address(self, name: str) -> int:
        return int(self._loaded[name])


def _link(
    code: bytes, exports: Iterable[str], imports: Mapping[str, int]
) -> tuple[llvm.ResourceTracker, llvm.LLJIT]:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    # A linker keeps some memory for every library that it has seen, so each gets its own.
    # JITLink maps all sections together. The older linker aborts if they land 2 GiB apart.
    linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    try:
        return builder.link(linker, "kernels"), linker
    except RuntimeError as error:
        raise TilewrightError(f"generated code does not link: {error}") from None


def _unload(loaded: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    with _using_llvm:
        loaded.close()
        linker.close()


def cached_object(identity: object, isa: Isa, emit: Callable[[Module], None]) -> bytes:
    """`identity` must determine all that `emit` does."""
    target = _triple(isa.architecture), isa.name, isa.cpu, isa.features
    key = store.key("code", store.source_digest(), llvmlite.__version__, target, identity)
    if entry := store.read(key):
        return entry["code"].tobytes()
    code = compile_object(isa, emit)
    store.write(key, {"code": np.frombuffer(code, np.uint8)}, f"machine code for {isa.name}")
    return code


@collector.paused()
def compile_object(isa: Isa, emit: Callable[[Module], None]) -> bytes:
    module = Module(isa)
    emit(module)
    with _using_llvm:
        return _object_code(module)


def _object_code(module: Module) -> bytes:
    machine, parsed = _optimize(module)
    return bytes(machine.emit_object(parsed))
