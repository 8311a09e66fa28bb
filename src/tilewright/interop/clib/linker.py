"""The system's C compiler, which is used only to link."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from tilewright.backends.cpu.isa import HOST
from tilewright.errors import TilewrightError

# Not x86 from elsewhere: llvmlite has only the host's assembler, and cpuid needs one.
_ARCHITECTURES = sorted({HOST, "aarch64"})
_OPTIONS = (
    *("-z", "defs"),  # a missing symbol fails here, and not in the user's program
    *("-z", "nodelete"),  # workers run this code for the life of the process, even after dlclose
    *("-z", "now", "-z", "relro", "-z", "noexecstack"),
    "--as-needed",
)


class Linker:
    """CC, or else `cc`. A cross-compiler gives a library for its own target."""

    def __init__(self) -> None:
        self._name = os.environ.get("CC", "").strip() or "cc"
        target = self._run("-dumpmachine").strip()
        self.architecture = target.partition("-")[0]
        if "linux" not in target or self.architecture not in _ARCHITECTURES:
            raise TilewrightError(
                f"the C library can be built for Linux on {' or '.join(_ARCHITECTURES)}, "
                f"but {self._name!r} links for {target!r}"
            )

    def shared_library(
        self, soname: str, objects: Mapping[str, bytes], exports: Iterable[str]
    ) -> bytes:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
            inputs = {Path(scratch, f"{name}.o"): code for name, code in objects.items()}
            for path, code in inputs.items():
                path.write_bytes(code)
            script, library = Path(scratch, "exports.map"), Path(scratch, soname)
            script.write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
            options = (*_OPTIONS, "-soname", soname, f"--version-script={script}")
            passed = (word for option in options for word in ("-Xlinker", option))
            self._run("-shared", "-pthread", *passed, "-o", library, *inputs, "-lm")
            return library.read_bytes()

    def _run(self, *arguments: str | Path) -> str:
        try:
            # CC may be a path with spaces, or a command with options.
            command = [self._name] if os.path.isfile(self._name) else shlex.split(self._name)
            done = subprocess.run(
                [*command, *arguments], capture_output=True, text=True, errors="replace"
            )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise TilewrightError(
                f"cannot run the linker {self._name!r} ({cause}): "
                "install a C compiler such as gcc, or name one in CC"
            ) from None
        if done.returncode:
            cause = "; ".join(done.stderr.strip().splitlines()[:3]) or f"status {done.returncode}"
            raise TilewrightError(f"the linker {self._name!r} failed: {cause}")
        return done.stdout
