"""An exported C library, as programs and ctypes see it."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import numpy as np
from support import require_tool

STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"
_SCALARS = {"float": ctypes.c_float, "double": ctypes.c_double, "int64_t": ctypes.c_int64}


def run(*command, status=0, stdin=None, cwd=None, **environment):
    """With none of our settings but those given."""
    inherited = {k: v for k, v in os.environ.items() if not re.match("TILEWRIGHT_(ISA|NUM)", k)}
    done = subprocess.run(
        [require_tool(str(command[0])), *map(str, command[1:])],
        env=inherited | {name: str(value) for name, value in environment.items()},
        input=stdin,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Pointer(ctypes.c_void_p):
    @classmethod
    def from_param(cls, value):
        address = value.ctypes.data if isinstance(value, np.ndarray) else value
        return ctypes.c_void_p.from_param(address)


class Exported:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "lib/libtilewright.so"
        header = (folder / "include/tilewright.h").read_text()
        self.header = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)

    def declarations(self):
        """Each function's result and parameters, by name."""
        found = re.findall(r"^(\w[\w ]* \*?)(\w+)\((.*?)\);", self.header, re.M | re.DOTALL)
        return {name: (result, parameters) for result, name, parameters in found}

    def constant(self, name):
        return int(re.search(rf"\b(?:TILEWRIGHT_)?{name} = (\d+)", self.header)[1])

    def load(self, path):
        """Typed by the header, so that a call tests that too."""
        library = ctypes.CDLL(str(path))
        for name, (result, parameters) in self.declarations().items():
            function = getattr(library, name)
            function.restype = ctypes.c_char_p if "*" in result else ctypes.c_int
            function.argtypes = [
                Pointer if "*" in each else _SCALARS.get(each.split()[0], ctypes.c_int)
                for each in parameters.split(",")
                if each != "void"
            ]
        return library

    def build(self, name, folder, *options, compiler="cc", link=True):
        """One of the programs in tests/interop/clib/programs."""
        source, lib = Path(__file__).parent / "interop/clib/programs" / name, self.path.parent
        linking = ("-L", lib, "-ltilewright", f"-Wl,-rpath,{lib}") if link else ()
        program = folder / source.stem
        include = "-I", self.folder / "include"
        run(compiler, *STRICT, *options, *include, source, "-o", program, "-pthread", *linking)
        return program
