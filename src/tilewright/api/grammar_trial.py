"""Compiles a grammar in a process of its own first.

A schema of a few kilobytes can overflow llguidance's stack, with a long chain of references, or
keep it busy for ever, with many patterns for one string. Neither can be caught in our process.
"""

import signal
import subprocess
import sys
from functools import lru_cache

SECONDS = 2  # of processor time, so a busy machine refuses nothing more
STACK_BYTES = 4 << 20  # half of what the thread that compiles it again will have


@lru_cache(maxsize=128)
def try_grammar(lark: str) -> str | None:
    """What went wrong, if llguidance did not come back. It reports other faults itself."""
    command = [sys.executable, "-I", "-S", __file__, *sys.path]
    # In a session of its own, it is spared the Ctrl-C that makes a server drain.
    done = subprocess.run(command, input=lark.encode(), capture_output=True, start_new_session=True)
    if done.returncode == -signal.SIGPROF:
        return f"it takes over {SECONDS} seconds to compile"
    if -done.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return "it is too large, or nested too deeply"
    done.check_returncode()  # anything else is no fault of the grammar's
    return None


def _compile() -> None:
    import resource
    import threading

    sys.path[:] = sys.argv[1:]
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()


if __name__ == "__main__":
    _compile()
