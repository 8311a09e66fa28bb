"""What generated code needs to be a C library: strings, static data, and calls to the system."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from tilewright.backends.cpu.builder import Argument, Builder, Module
from tilewright.backends.cpu.values import POINTER, Pointer, Value, llvm_type

LINE_BYTES = 1024  # longer strings are cut short: they lie on a stack that may be small
_STANDARD_ERROR = 2
_WORD = llvm_type("int64")
# The count of each one's fixed parameters.
_VARIADIC = {"cblas_xerbla": 3, "dprintf": 2, "snprintf": 3, "sscanf": 2}


def call(k: Builder, name: str, *arguments: Argument | str) -> Value:
    """Call a C function that returns a pointer, a size or nothing. Arguments go as whole words."""
    words = [_word(k, argument) for argument in arguments]
    _declare(k.module, name, len(words))
    return k.call(name, *words)


def call_int(k: Builder, name: str, *arguments: Argument | str) -> Value:
    """The same for one that returns an `int`, which leaves half of its register undefined."""
    return call(k, name, *arguments).astype("int32").astype("int64")


def _word(k: Builder, argument: Argument | str) -> Value:
    if isinstance(argument, str):
        return text(k, argument)
    return argument.address if isinstance(argument, Pointer) else k.value(argument)


def _declare(module: Module, name: str, parameters: int) -> ir.Function:
    signature = ir.FunctionType(_WORD, [_WORD] * _VARIADIC.get(name, parameters), name in _VARIADIC)
    return module.llvm.globals.get(name) or ir.Function(module.llvm, signature, name)


def has_function(k: Builder, name: str, parameters: int) -> Value:
    """Whether the program, or another of its libraries, defines this. It need not."""
    _declare(k.module, name, parameters).linkage = "extern_weak"
    return ~k.function_address(name).equals(0)


def optional_variable(k: Builder, name: str, dtype: str) -> Pointer:
    """A variable of the program or of another of its libraries. It is at 0 if there is none."""
    return Pointer(k, _global(k.module, name, llvm_type(dtype), "extern_weak"), dtype)


def static(k: Builder, name: str, words: int = 1) -> Pointer:
    """Words that start as zeros, and that all uses of the name share."""
    return Pointer(k, _global(k.module, name, ir.ArrayType(_WORD, words), "internal"), "int64")


def text(k: Builder, string: str) -> Value:
    """The address of a constant C string."""
    data = bytearray(string.encode() + b"\0")
    kind = ir.ArrayType(llvm_type("int8"), len(data))
    constant = _global(k.module, f"text_{data.hex()}", kind, "private")
    constant.initializer, constant.global_constant = kind(data), True
    return Pointer(k, constant, "int8").address


def text_at(k: Builder, index: Value, strings: Sequence[str], otherwise: str) -> Value:
    result = text(k, otherwise)
    for number, string in enumerate(strings):
        result = index.equals(number).select(text(k, string), result)
    return result


def function_table(k: Builder, name: str, functions: Sequence[str]) -> Pointer:
    """The addresses of functions in the library's other objects."""
    kind = ir.ArrayType(POINTER, len(functions))
    table = _global(k.module, name, kind, "internal")
    table.initializer = kind([_declare(k.module, function, 0) for function in functions])
    table.global_constant = True
    return Pointer(k, table, "int64")


def run_on_load(module: Module, function: str) -> None:
    entry = _global(module, f"{function}_on_load", POINTER, "")
    entry.initializer, entry.section = module.llvm.globals[function], ".init_array"


def _global(module: Module, name: str, kind: ir.Type, linkage: str) -> ir.GlobalVariable:
    variable = module.llvm.globals.get(name) or ir.GlobalVariable(module.llvm, kind, name)
    variable.linkage = linkage
    return variable


def complain(k: Builder, template: str, *arguments: Argument | str) -> None:
    """Print a line on standard error."""
    call(k, "dprintf", _STANDARD_ERROR, f"tilewright: {template}\n", *arguments)


def formatted(k: Builder, template: str, *arguments: Argument | str) -> Pointer:
    result = k.stack("int8", LINE_BYTES)
    call(k, "snprintf", result, LINE_BYTES, template, *arguments)
    return result


def setting(k: Builder, name: str) -> Pointer:
    """An environment variable without the spaces around it. It is empty if it is not set."""
    value = call(k, "getenv", name)
    value = value.equals(0).select(text(k, ""), value)
    result = formatted(k, "%s", value + call(k, "strspn", value, " \t\n"))
    with k.repeat() as leave_if:
        length = call(k, "strlen", result)
        leave_if(length.equals(0))
        leave_if(call(k, "strchr", " \t\n", result[length - 1].astype("int64")).equals(0))
        result[length - 1] = 0
    return result


@contextmanager
def lines(k: Builder, path: Pointer) -> Iterator[Pointer]:
    """A loop over a file's lines. A file that cannot be opened has none."""
    line, file = k.stack("int8", LINE_BYTES), call(k, "fopen", path, "re")
    with k.when(~file.equals(0)):
        with k.repeat() as leave_if:
            leave_if(call(k, "fgets", line, LINE_BYTES, file).equals(0))
            yield line
        call(k, "fclose", file)


def scan(k: Builder, string: Argument, template: str, *fields: Pointer) -> Value:
    """Whether `sscanf` filled all of the fields."""
    return call_int(k, "sscanf", string, template, *fields).equals(len(fields))
