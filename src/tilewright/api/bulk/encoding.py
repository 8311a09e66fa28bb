"""Rows through an encoder: `embed` and `classify`."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tilewright.api.bulk.results import Result, Task
from tilewright.api.bulk.rows import Row
from tilewright.api.model import Model
from tilewright.errors import TextError, TruncationWarning

FIELDS = ("text",)
# A call should be long enough to hide its last, part-filled step, and short enough to lose.
MIN_ROWS, MAX_ROWS, ENOUGH_BYTES = 16, 1024, 128 << 10

Method = Callable[[list[Any]], list[dict[str, Any]]]


def embedding(model: Model, **options: Any) -> Task:
    def embed(texts: list[Any]) -> list[dict[str, Any]]:
        vectors = model.embed(texts, **options)
        finite: Any = np.isfinite(vectors).all(axis=1)
        return [
            {"embedding": vector} if is_finite else {"error": "the model gave NaN or infinity"}
            for vector, is_finite in zip(vectors, finite, strict=True)
        ]

    width = model.embed([], **options).shape[1]  # which also checks the options
    return Task("embed", options, partial(_results, embed), width)


def classifying(model: Model, **options: Any) -> Task:
    def classify(texts: list[Any]) -> list[dict[str, Any]]:
        answers = model.classify(texts, **options)
        return [each if isinstance(each, dict) else {"labels": each} for each in answers]

    classify([])  # checks the options
    return Task("classify", options, partial(_results, classify))


def _results(method: Method, rows: Iterator[Row]) -> Iterator[list[Result]]:
    for block in _blocks(rows):
        results = [Result.of(row) for row in block]
        _fill(method, [result for result in results if not result.fields])
        yield results


def _blocks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    block: list[Row] = []
    for row in rows:
        block.append(row)
        is_large = row.end.size - block[0].end.size >= ENOUGH_BYTES
        if len(block) >= (MIN_ROWS if is_large else MAX_ROWS):
            yield block
            block = []
    if block:
        yield block


def _fill(method: Method, results: list[Result]) -> None:
    """Give each result its fields, or the error for which the model refuses its text."""
    if not results:
        return
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TruncationWarning)
            answers = method([result.row.value for result in results])
    except TextError as error:
        bad = error.index
        results[bad].fields["error"] = error.problem
        # The rest goes in halves, or it would be tokenised again for each of its bad rows.
        middle = (bad + 1 + len(results)) // 2
        for part in (results[:bad], results[bad + 1 : middle], results[middle:]):
            _fill(method, part)
        return
    for result, answer in zip(results, answers, strict=True):
        result.fields.update(answer)
    for warning in caught:
        if isinstance(warning.message, TruncationWarning):
            for index in warning.message.indices:
                results[index].fields["truncated"] = True
        else:
            warnings.warn(warning.message, stacklevel=1)
