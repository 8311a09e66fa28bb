"""Several ranks of one thread each, beside one."""
