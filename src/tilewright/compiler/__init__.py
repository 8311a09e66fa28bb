"""From a graph to a plan: fuse operations into kernels, then place their buffers."""
