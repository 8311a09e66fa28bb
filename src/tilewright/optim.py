"""So that `import tilewright.optim` gives `tw.optim`."""

import sys

from tilewright.train import optim

sys.modules[__name__] = optim
