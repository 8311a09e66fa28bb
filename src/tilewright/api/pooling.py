"""From the hidden states of a text's tokens to its embedding, by sentence-transformers' modules."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tilewright import lang
from tilewright.api.sentence_files import Module, SentenceFiles, read_config, unsupported
from tilewright.errors import ModelError
from tilewright.models import hub
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.config import Config

Rows = NDArray[np.float32]


def _weighted_mean(rows: Rows, skipped: int) -> Rows:
    weights = np.arange(skipped + 1, skipped + len(rows) + 1, dtype=np.float32)
    mean: Rows = (rows * weights[:, None]).sum(0) / weights.sum()
    return mean


# Each takes a text's rows, and how many before them were left out. np.add.reduceat would do all
# the texts at once, but walks down the columns and is several times slower.
_MODES: dict[str, Callable[[Rows, int], Rows]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: np.maximum.reduce(rows),
    "mean": lambda rows, _: np.add.reduce(rows) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: np.add.reduce(rows) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}
_OLDER_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    "Identity": None,
    "Tanh": lang.tanh,
    "ReLU": lang.relu,
    "GELU": lang.gelu,
    "SiLU": lang.silu,
    "Sigmoid": lang.sigmoid,
}


class Pooling:
    """The modules after the transformer. Without any listed, the mean of all the tokens."""

    def __init__(self, checkpoint: Checkpoint, files: SentenceFiles, width: int) -> None:
        config, rest = Config({}), list[Module]()
        if files.modules == []:
            raise ModelError("modules.json has no Pooling, so the model gives no embedding")
        if files.modules:
            first, *rest = files.modules
            if first.kind != "Pooling":
                raise unsupported(first, "before pooling")
            config = read_config(checkpoint, f"{first.path}/config.json", optional=False)
        self._modes = _read_modes(config)
        self.includes_prompt = config.flag("include_prompt", True)
        self.truncate_dim = files.model.integer("truncate_dim", None)
        self.width = width * len(self._modes)
        self._stages: list[Callable[[Rows], Rows]] = []
        for module in rest:
            if module.kind not in ("Dense", "Normalize", "Dropout"):
                raise unsupported(module, "after pooling")
            file = f"{module.path}/config.json"
            config = read_config(checkpoint, file) if module.has_config else Config({})
            config.require("module_input_name", "sentence_embedding")
            config.require("module_output_name", "sentence_embedding")
            if module.kind == "Normalize":
                self._stages.append(normalized)
            elif module.kind == "Dense":
                self._stages.append(dense := _Dense(checkpoint, module.path, config, self.width))
                self.width = dense.width

    def needs_first_only(self, skipped: int) -> bool:
        return self._modes == ["cls"] and not skipped

    def __call__(self, states: Rows, lengths: Sequence[int], skipped: int) -> Rows:
        """Pool each text's `lengths[i]` rows, apart from the first `skipped`."""
        pooled = np.empty((len(lengths), len(self._modes), states.shape[1]), np.float32)
        end = 0
        for text, length in enumerate(lengths):
            start, end = end + min(skipped, length - 1), end + length
            for place, mode in enumerate(self._modes):
                pooled[text, place] = _MODES[mode](states[start:end], skipped)
        vectors: Rows = pooled.reshape(len(lengths), -1)
        for stage in self._stages:
            vectors = stage(vectors)
        return vectors


def normalized(vectors: Rows) -> Rows:
    norms = np.sqrt(np.add.reduce(vectors * vectors, 1, keepdims=True))
    return np.divide(vectors, np.maximum(norms, 1e-12), dtype=np.float32)


def torch_class(path: str) -> str | None:
    """The last name in a path such as torch.nn.modules.activation.Tanh."""
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else None


def _read_modes(config: Config) -> list[str]:
    flagged = [mode for flag, mode in _OLDER_FLAGS.items() if config.flag(flag, False)]
    modes = config.get("pooling_mode", flagged or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or any(mode not in list(_MODES) for mode in modes):
        config.require("pooling_mode")
    return list(modes)


class _Dense:
    def __init__(self, checkpoint: Checkpoint, path: str, config: Config, inputs: int) -> None:
        from tilewright import blas  # slow to import, and few models have this module

        self.width = config.integer("out_features")
        activation = torch_class(config.text("activation_function", "torch.nn.Tanh"))
        if activation not in _ACTIVATIONS:
            config.require("activation_function")
        checkpoint.fetch([f"{path}/{hub.WEIGHTS}"])
        weights = Checkpoint(checkpoint.folder / path).weights()

        def read(name: str, *shape: int) -> Rows:
            return weights.read(name, shape).astype(np.float32)

        self._matmul, self._activation = blas.matmul, _ACTIVATIONS[str(activation)]
        self._matrix = blas.pack(read("linear.weight", self.width, inputs).T)
        self._bias = read("linear.bias", self.width) if config.flag("bias", True) else None
        self._has_residual, self._projection = config.flag("use_residual", False), None
        if self._has_residual and self.width != inputs:
            self._projection = blas.pack(read("residual.weight", self.width, inputs).T)

    def __call__(self, x: Rows) -> Rows:
        y: Rows = self._matmul(x, self._matrix, bias=self._bias, activation=self._activation)
        if self._has_residual:
            y += x if self._projection is None else self._matmul(x, self._projection)
        return y
