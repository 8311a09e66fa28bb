"""`tilewright run`."""

import sys
from pathlib import Path

from tilewright.cli import arguments as arg
from tilewright.cli.arguments import argument
from tilewright.errors import InputError, TilewrightError


@arg.command(
    argument("file", "FILE", "A .tw file.", type=arg.PATH),
    argument("arguments", "[ARGUMENT]...", "For its sys.argv.", nargs=-1),
    context_settings={"allow_interspersed_args": False},
    name="run",
)
def run_file(file: Path, arguments: tuple[str, ...]) -> None:
    """Run a program in the tensor language."""
    from tilewright.lang.blame import theirs
    from tilewright.lang.dialect import import_file  # late, so that --help needs no compiler

    sys.argv[:] = str(file), *arguments
    sys.path.insert(0, str(file.resolve().parent))
    try:
        import_file(file, "__main__")
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}:{error.offset}: {error.msg}") from None
    except TilewrightError, OSError:
        raise
    except Exception as error:  # the program's own mistake, among twenty frames of the tracer
        import traceback

        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = theirs(report.stack) or report.stack
        report.print()
        sys.exit(1)
