"""A weight layout from outside the package: each panel's streams lie together.

By default a stream runs through all the panels. Here a panel is one piece of memory, which suits a
program that pages, locks or places its weights by columns.
"""

import numpy as np

import tilewright as tw
from tilewright.blas import Layout, Strides


class WholePanels(Layout):
    def strides(self, depth, columns):
        """Sizes may be numbers or a kernel's run-time values, so use only arithmetic on them."""
        streams, _, runs, *_ = self.shape(depth, columns)
        run = self.run_bytes(self.panel)
        return Strides(stream=runs * run, panel=streams * runs * run, run=run)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in [(8, 1024), (1024, 512)])
    same = np.array_equal(x @ tw.pack(w, layout=WholePanels), x @ tw.pack(w))
    print("the same bits as the default layout:", same)
