"""The command line."""

import atexit
import gc
import io
import sys


def _skip_last_collection() -> None:
    """A model's objects take it 0.1 s. But Triton would then report its own as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # models write characters that locales lack
    if isinstance(sys.stdin, io.TextIOWrapper):  # the tokenizer names any byte that was escaped
        encoding = None if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    atexit.register(_skip_last_collection)
    try:
        from tilewright.cli.app import run  # in here, so that Ctrl-C during imports is quiet too

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
