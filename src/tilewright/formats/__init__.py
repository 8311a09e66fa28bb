"""Number formats for weights: for each, a decoder and, if it is lossy, a quantiser."""

from tilewright.formats.base import Format
from tilewright.formats.float8 import FLOAT8
from tilewright.formats.floats import BFLOAT16, FLOAT16, FLOAT32, NATIVE_BFLOAT16
from tilewright.formats.int4 import INT4
from tilewright.formats.int8 import INT8
from tilewright.formats.int16 import INT16

__all__ = [
    "BFLOAT16",
    "FLOAT8",
    "FLOAT16",
    "FLOAT32",
    "FORMATS",
    "INT4",
    "INT8",
    "INT16",
    "NATIVE_BFLOAT16",
    "Format",
]

FORMATS: dict[str, Format] = {
    repr(each): each for each in (FLOAT32, FLOAT16, BFLOAT16, INT16, INT8, INT4)
}
