"""The element-wise operations, as Triton expressions of their operands and attributes."""

ELEMENTWISE = {
    "copy": "{0}",
    "astype": "numbers.convert({0}, tl.{dtype})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "numbers.divide({0}, {1})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "negative": "{0} * -1",  # Triton's own is 0 - x, which loses the sign of zero
    "abs": "tl.abs({0})",
    "round": "numbers.round_to_even({0})",
    "sqrt": "numbers.sqrt({0})",
    "exp": "numbers.exp({0})",
    "tanh": "numbers.tanh({0})",
    "erf": "tl.erf({0})",
    "normal_cdf": "numbers.normal_cdf({0})",
    "sin": "numbers.sine({0}, False)",
    "cos": "numbers.sine({0}, True)",
}
