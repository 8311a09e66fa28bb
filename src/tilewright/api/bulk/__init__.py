"""Run a model over a file of any length, a row at a time. Start reading at `job.py`."""
