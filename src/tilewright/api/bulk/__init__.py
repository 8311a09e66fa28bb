"""Run a model over a file of any length, a block of rows at a time. Start reading at `job.py`."""
