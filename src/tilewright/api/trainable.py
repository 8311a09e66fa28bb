"""A checkpoint opened for fine-tuning, through the forward function that inference uses."""

import json
import os
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright import lang as tw
from tilewright.api.encoding import EncoderSettings
from tilewright.api.folders import new_folder, write_model
from tilewright.api.generating import TextSettings
from tilewright.errors import InputError, ModelError, TextError
from tilewright.lang import Tensor, trees
from tilewright.lang.eager import SelfNaming
from tilewright.models import hub
from tilewright.models.base import Decoder, Encoder, Family
from tilewright.models.batch import Texts
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Stack
from tilewright.models.dropout import Dropout
from tilewright.models.families import family_for
from tilewright.models.weights import Matrix, Weight

Parameters = Mapping[str, Any]


class Examples(NamedTuple):
    texts: Texts[Any]
    labels: Any  # for each of the output rows


class Trainable:
    """`parameters` are float32. Tensors that share a product are stacked under the first's name."""

    def __init__(self, name: str | os.PathLike[str], dropout: bool = True) -> None:
        self._checkpoint = checkpoint = Checkpoint(name)
        self._family = family = family_for(checkpoint.config)
        if not isinstance(family, Decoder | Encoder) or checkpoint.stored_precision():
            raise ModelError(f"{checkpoint.name}: only unquantised decoders and encoders train")
        family.dropout = Dropout(checkpoint.config if dropout else None)
        self._tokenizer = (
            EncoderSettings.read(checkpoint, family)
            if isinstance(family, Encoder)
            else TextSettings.fetch(checkpoint)
        ).tokenizer
        self._weights, self._tree = checkpoint.weights(family.rename), family.parameters()
        self._weights.verify()
        trees.flatten(self._tree, lambda x: isinstance(x, Weight), leaves := list[Weight]())
        self.parameters: dict[str, np.ndarray] = {}
        self._names: dict[Weight, str] = {}
        for leaf in leaves:
            values = np.concat(leaf.tensors(self._weights), dtype=np.float32)
            twin = self.parameters.get(leaf.tied_to or "")
            is_tied = twin is not None and np.array_equal(twin, values)
            self._names[leaf] = str(leaf.tied_to) if is_tied else leaf.name
            self.parameters.setdefault(self._names[leaf], np.ascontiguousarray(values))
        self._weights.release()
        self._compiled = SelfNaming(self._forward, (), {})

    def batch(
        self, texts: Sequence[str | Sequence[int]], labels: Sequence[int] | None = None
    ) -> Examples:
        """Texts or lists of ids, packed. A decoder's labels are its next tokens."""
        family, is_decoder = self._family, isinstance(self._family, Decoder)
        if isinstance(texts, str) or not len(texts):
            raise InputError("a batch is a list of one or more texts")
        if labels is not None and (is_decoder or len(labels) != len(texts)):
            raise InputError("labels are for a classifier, with one for each text")
        ids = [self._ids(number, text, 1 + is_decoder) for number, text in enumerate(texts)]
        inputs = [each[:-1] for each in ids] if is_decoder else ids
        tokens, lengths = np.concat(inputs), list(map(len, inputs))
        starts, rows = np.cumsum([0, *lengths[:-1]]), np.arange(len(tokens))
        positions = rows - starts.repeat(lengths)
        if isinstance(family, Encoder):
            positions = family.position_rows(tokens, positions)
            rows = starts if family.label_count else rows
        indices = (each.astype(np.int32) for each in (tokens, positions, 0 * tokens, starts, rows))
        targets = np.concat([each[1:] for each in ids]) if is_decoder else labels
        packed = Texts(*indices)
        if family.dropout.rate(family.attention_dropout):
            places = np.arange(max(lengths))
            grid = np.where(places < np.c_[lengths], np.c_[starts] + places, -1)
            packed = packed._replace(grid=grid.astype(np.int32))
        return Examples(packed, None if targets is None else np.asarray(targets))

    def _ids(self, number: int, text: str | Sequence[int], fewest: int) -> np.ndarray:
        context, vocabulary = self._family.context, self._family.vocabulary
        if isinstance(text, str):
            if self._tokenizer is None:
                raise TextError(number, "the model has no tokenizer, so give ids")
            (text,) = self._tokenizer.encode_whole([text], context + 1)
        ids = np.asarray(text)
        if ids.ndim != 1 or not fewest <= len(ids) <= context:
            raise TextError(number, f"needs {fewest} to {context} tokens: drop or split it")
        if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary:
            raise TextError(number, f"ids are integers from 0 to {vocabulary - 1}")
        return ids.astype(np.int64)

    def forward(self, parameters: Parameters, batch: Examples) -> Tensor:
        """Logits, or the hidden states of an encoder with no head."""
        logits: Tensor = self._compiled(parameters, batch)
        return logits

    def _forward(self, parameters: Parameters, batch: Examples) -> Tensor:
        return forward_on(self._family, self._tree, self._names, parameters, batch.texts)

    def loss(self, parameters: Parameters, batch: Examples) -> Tensor:
        """The mean cross-entropy."""
        if batch.labels is None or getattr(self._family, "label_count", 2) < 2:
            raise InputError("loss needs a decoder, or labels and a classifier of several classes")
        return tw.cross_entropy(self.forward(parameters, batch), batch.labels)

    def save(self, parameters: Parameters, out: str | os.PathLike[str]) -> None:
        """A new folder in float32, with the checkpoint's names, which transformers opens too."""
        if not isinstance(parameters, Mapping):
            kind = type(parameters).__name__
            raise InputError(f"save takes a dict, such as trainer.parameters, not {kind}")
        for name, own in self.parameters.items():
            if np.shape(parameters.get(name, ())) != own.shape:
                raise InputError(f"the parameters lack {name}, or its shape is not {own.shape}")
        tensors = self._weights.as_stored()
        # Each leaf knows where it lies in the checkpoint's tensors, and so in copies of them.
        copies: dict[str, np.ndarray] = {}

        def read(name: str, shape: Sequence[int]) -> np.ndarray:
            return copies.setdefault(self._weights.stored_name(name), np.empty(shape, np.float32))

        editable: Any = copy(self._weights)
        editable.read = read
        for leaf, name in self._names.items():
            parts = leaf.tensors(editable)
            ends = np.cumsum([len(part) for part in parts])[:-1]
            for part, values in zip(parts, np.split(parameters[name], ends), strict=True):
                part[...] = values
        config = {k: v for k, v in self._checkpoint.config.values.items() if k != "torch_dtype"}
        with new_folder(Path(out)) as folder:
            weights = folder / hub.WEIGHTS
            write_model(weights, tensors | copies, {"format": "pt"}, self._checkpoint.folder)
            (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}, indent=2))


def forward_on(
    family: Family,
    tree: Any,
    names: Mapping[Weight, str],
    parameters: Parameters,
    texts: Texts[Any],
) -> Tensor:
    """With each weight of the `tree` taken from the parameter that it `names`."""

    def value(leaf: Weight) -> Tensor:
        tensor = tw.asarray(parameters[names[leaf]])
        if not isinstance(leaf, Matrix):
            return tensor
        *stack, depth, count = leaf.operand_shape
        return tw.reshape(tensor, (*stack, count, depth)).mT

    w = trees.replace(tree, Weight, value)
    if isinstance(family, Encoder):
        return family.forward(w, texts)
    assert isinstance(family, Stack)
    return family.forward(w, texts, None)[0]


def load_trainable(name: str | os.PathLike[str], dropout: bool = True) -> Trainable:
    """Open a decoder or an encoder for fine-tuning, by its name on the Hub or from a folder.

    With `dropout`, it drops what its config says to, but only in a trainer or under `nn.training`.
    """
    return Trainable(name, dropout)
