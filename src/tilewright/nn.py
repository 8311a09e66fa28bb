"""So that `import tilewright.nn` gives `tw.nn`."""

import sys

from tilewright.lang import nn

sys.modules[__name__] = nn
