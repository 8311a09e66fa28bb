"""How a function gives itself a gradient, in place of that of the operations that it is made of."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from tilewright.ir.graph import Node, ancestry, apply, next_serial
from tilewright.lang import trees
from tilewright.lang.tensor import Operand, Tensor, to_node

Gradients = Sequence[Tensor | None]


@dataclass(eq=False)
class Rule:
    """`backward(gradients, wanted)` is given its results' gradients, and gives its inputs'.

    One that is larger than its input is summed down to it.
    """

    inputs: list[Node]
    backward: Callable[[Gradients, list[bool]], Gradients]
    name: str = ""
    again: Callable[[], Tensor] | None = None  # if computing the result costs less than keeping it
    results: list[Node] = field(default_factory=list, repr=False)

    def attach(self, *results: Tensor) -> list[Tensor]:
        self.results = [apply("alias", result.node, rule=self) for result in results]
        return list(map(Tensor, self.results))


def with_gradient(
    result: Tensor,
    inputs: Sequence[Operand],
    backward: Callable[[Tensor, Tensor], Gradients],
    name: str = "",
    again: Callable[[], Tensor] | None = None,
) -> Tensor:
    """`backward(g, result)` gives each input's gradient. Those not wanted are never computed."""

    def run(gradients: Gradients, wanted: list[bool]) -> Gradients:
        assert gradients[0] is not None
        return backward(gradients[0], attached)

    (attached,) = Rule(list(map(to_node, inputs)), run, name, again).attach(result)
    return attached


def remembered(x: Tensor) -> Tensor:
    """A value of the forward pass, as the backward pass had best come by it."""
    rule = x.node.attributes.get("rule")
    return apart("again", rule.again) if rule and rule.again else x


def apart[T](role: Hashable, compute: Callable[[], T]) -> T:
    """Keep a computation from being merged with an equal one in another role.

    A value with one reader is fused into it. With two, it would be stored.
    """
    start, result, tensors = next_serial(), compute(), list[Tensor]()
    trees.flatten(result, lambda item: isinstance(item, Tensor), tensors)
    for node in ancestry((tensor.node for tensor in tensors), after=start):
        node.tag = role, node.tag
    return result
