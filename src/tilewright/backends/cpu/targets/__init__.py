"""One file for each family of instruction sets: its dot steps and its rows of `isa.ISAS`."""
