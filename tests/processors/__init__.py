"""Ways to run code for processors that this machine is not."""
