"""Number formats for weights: for each, a decoder and, if it is lossy, a quantiser."""

from tilewright.formats.base import Format
from tilewright.formats.float8 import FLOAT8
from tilewright.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from tilewright.formats.int8 import INT8

__all__ = ["BFLOAT16", "FLOAT8", "FLOAT16", "FLOAT32", "FORMATS", "INT8", "Format"]

FORMATS: dict[str, Format] = {each.dtype: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT8)}
