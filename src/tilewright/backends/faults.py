"""What a kernel leaves in its call's status word when an index is out of range."""

from tilewright.errors import OutOfRangeError
from tilewright.ir.attention import BAD_STARTS

BAD_INDEX, BAD_PAGE, BAD_START = 1, 2, 3

_MESSAGES = {
    BAD_INDEX: "take: an index is negative or past the end of its table",
    BAD_PAGE: "a layer, position, sequence or page is outside the KV cache or its page table",
    BAD_START: BAD_STARTS,
}


def fault(status: int) -> OutOfRangeError:
    return OutOfRangeError(_MESSAGES[status])
