"""One model on several ranks. The first has the engine, and tells the others what to run."""
