"""What a model's forward function is told about one step."""

from typing import Generic, NamedTuple, TypeVar

Indices = TypeVar("Indices")


class Batch(NamedTuple, Generic[Indices]):
    """The tokens of one or more sequences, packed with no padding.

    The engine fills it with int32 arrays, and a traced model sees tensors.
    """

    tokens: Indices  # [rows] token ids
    positions: Indices  # [rows] each token's position in its sequence
    sequences: Indices  # [rows] each token's row in `page_table`
    page_table: Indices  # [sequences, pages] KV pages in order of position, padded with 0
    outputs: Indices  # [outputs] the rows whose logits are wanted; may be empty
