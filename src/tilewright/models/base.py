"""The three kinds of model family, and what each must provide."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tilewright.lang import Tensor
from tilewright.models.batch import Batch, Cross, Texts
from tilewright.models.config import Config
from tilewright.models.dropout import Dropout, Setting

MAX_LAYERS = 1024


def layer_count(config: Config, setting: str) -> int:
    return config.count(setting, MAX_LAYERS)


class Family(ABC):
    """Made from a `Config`. It holds no weights: `forward` is given them."""

    vocabulary: int
    context: int  # the most tokens in a sequence
    layers: int  # of the decoder, where there is an encoder too
    heads: int
    dropout = Dropout()  # fine-tuning puts the checkpoint's in its place
    attention_dropout: Setting = "attention_dropout", 0.0

    @abstractmethod
    def parameters(self) -> Any:
        """A tree of tuples and lists whose leaves are `Weight`s."""

    def rename(self, name: str) -> str | None:
        """What `parameters` calls a tensor of the checkpoint; None if it is rightly unused."""
        return name


class Generator(Family):
    """A family that writes tokens, and so has a KV cache."""

    kv_heads: int
    head_size: int
    first_token: object = None  # what a document starts with, as the config has it


class Decoder(Generator):
    @abstractmethod
    def forward(self, w: Any, batch: Batch[Tensor], cache: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the batch's output rows, and the updated cache."""


class EncoderDecoder(Generator):
    start_token: int  # the decoder's first input

    @abstractmethod
    def encode(self, w: Any, batch: Batch[Tensor], starts: Tensor, cache: Tensor) -> Tensor:
        """Fill the pages of whole source texts with every decoder layer's keys and values."""

    @abstractmethod
    def forward(
        self, w: Any, batch: Batch[Tensor], cross: Cross[Tensor], cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits of the batch's output rows, and the updated cache."""


class Encoder(Family):
    width: int
    token_types: int  # 0 if the model does not tell the texts of a pair apart
    label_count: int  # 0 if it has no head that classifies

    @abstractmethod
    def forward(self, w: Any, texts: Texts[Tensor]) -> Tensor:
        """For each output row, the last hidden state; or, with a head, the labels' logits."""

    def position_rows(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`Texts.positions`, from each packed token's place in its text."""
        return positions
