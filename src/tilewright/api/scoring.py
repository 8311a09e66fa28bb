"""From a classifier's logits to scores and labels."""

from collections.abc import Callable
from typing import TypedDict

import numpy as np

from tilewright.api.pooling import Rows, torch_class
from tilewright.errors import InputError, ModelError
from tilewright.models.config import Config


class Prediction(TypedDict):
    label: str
    score: float


def sigmoid(logits: Rows) -> Rows:
    scores: Rows = np.exp(-np.logaddexp(0, -logits))  # cannot overflow
    return scores


def _softmax(logits: Rows) -> Rows:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    scores: Rows = powers / powers.sum(1, keepdims=True)
    return scores


_FUNCTIONS: dict[str, Callable[[Rows], Rows]] = {
    "sigmoid": sigmoid,
    "softmax": _softmax,
    "none": lambda logits: logits,
}
_RANKING: dict[str, Callable[[Rows], Rows]] = {
    "Sigmoid": sigmoid,
    "Identity": _FUNCTIONS["none"],
    "Tanh": np.tanh,
}


class Labels:
    """The choices of transformers' text-classification pipeline."""

    def __init__(self, config: Config, count: int) -> None:
        names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(count)}
        if not isinstance(names, dict) or any(str(n) not in names for n in range(count)):
            raise ModelError(f"config.json's id2label does not name labels 0 to {count - 1}")
        self.names = tuple(names[str(n)] for n in range(count))
        problem = config.get("problem_type")
        is_independent = problem == "multi_label_classification" or count == 1
        self._usual = (
            "none" if problem == "regression" else "sigmoid" if is_independent else "softmax"
        )

    def function(self, name: str | None) -> Callable[[Rows], Rows]:
        chosen = self._usual if name is None else str(name).lower()
        if chosen not in _FUNCTIONS:
            raise InputError(f"function_to_apply is {name!r}: use {', '.join(_FUNCTIONS)} or None")
        return _FUNCTIONS[chosen]

    def best(self, scores: Rows, count: int | None) -> list[list[Prediction]]:
        """For each row, its `count` highest scores in order; all of them if None."""
        labels = np.argsort(-scores, axis=1, kind="stable")[:, :count]
        ranked = np.take_along_axis(scores, labels, 1)
        return [
            [{"label": self.names[n], "score": score} for n, score in zip(*row, strict=True)]
            for row in zip(labels.tolist(), ranked.tolist(), strict=True)
        ]


def ranking_function(config: Config, saved: Config) -> Callable[[Rows], Rows]:
    """CrossEncoder's activation, which its versions have saved in three places."""
    section = config.get("sentence_transformers")
    places = [
        (saved, "activation_fn"),
        (Config(section if isinstance(section, dict) else {}), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    for place, name in places:
        if (path := place.text(name, None)) is not None:
            if torch_class(path) not in _RANKING:
                place.require(name)
            return _RANKING[str(torch_class(path))]
    return sigmoid
