"""What packed matrices, dense or sparse, have in common."""

from typing import Any, NoReturn

from tilewright.errors import InputError


class RightOperand:
    """It can only stand on the right of a product."""

    __array_ufunc__ = None  # so that `array @ packed` comes here

    def __rmatmul__(self, a: Any) -> Any:
        from tilewright.blas.products import matmul  # which takes this class

        return matmul(a, self)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise InputError("a packed matrix can only be the right operand of a product")
