"""From a plan to machine code, and the runtimes that run it."""
