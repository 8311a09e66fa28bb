"""The engines that embed texts, behind one interface. Each imports its library when it is made."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .engines import ctranslate2, load_tilewright, load_tokenizer
from .rows import Precision

BATCH = 8
Forward = Callable[[np.ndarray, np.ndarray], Any]


class Encoder(Protocol):
    def embed(self, texts: list[str]) -> np.ndarray:
        """Each text's mean over its tokens, in the order of the texts."""


class Tilewright:
    def __init__(self, folder: Path, precision: Precision, threads: int) -> None:
        self.model = load_tilewright(folder, precision)

    def embed(self, texts: list[str]) -> np.ndarray:
        return self.model.embed(texts)


class Padded:
    """Tokenising, batching and pooling, for a peer that only runs the network.

    Texts are sorted by their tokens, so little is padding. Several batches run side by side with a
    thread each, which is faster than sharing each batch among the threads.
    """

    def __init__(self, folder: Path, precision: Precision, threads: int) -> None:
        self.folder, self.int8, self.threads = folder, precision == "int8", threads
        self.tokenizer = load_tokenizer(folder)
        self.pool = ThreadPoolExecutor(threads)
        self.network = cache(self.load)

    def load(self, streams: int) -> Forward:
        """A function from ids and mask to hidden states, for `streams` callers at a time."""
        raise NotImplementedError

    def embed(self, texts: list[str]) -> np.ndarray:
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        if len(ids) <= BATCH:
            return pooled(self.network(1), ids)
        order = np.argsort([-len(row) for row in ids])
        batches = ([ids[i] for i in order[at : at + BATCH]] for at in range(0, len(ids), BATCH))
        parts = self.pool.map(partial(pooled, self.network(self.threads)), batches)
        return np.vstack(list(parts))[np.argsort(order)]


def pooled(forward: Forward, rows: list[list[int]]) -> np.ndarray:
    lengths = np.array([[len(row)] for row in rows])
    mask = np.arange(lengths.max()) < lengths
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    hidden = np.asarray(forward(ids, mask.astype(np.int32)))
    means: np.ndarray = (mask / lengths).astype(np.float32)[:, None] @ hidden
    return means[:, 0]


def inputs(ids: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": ids, "token_type_ids": np.zeros_like(ids), "attention_mask": mask}


class OnnxRuntime(Padded):
    def load(self, streams: int) -> Forward:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads // streams
        path = self.folder / ("onnx/int8.onnx" if self.int8 else "onnx/fp32.onnx")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda ids, mask: session.run(None, inputs(ids, mask))[0]


class OpenVino(Padded):
    def load(self, streams: int) -> Forward:
        import threading

        from openvino import Core

        path = self.folder / ("ov-int8" if self.int8 else "ov-fp32") / "openvino_model.xml"
        settings = {"INFERENCE_NUM_THREADS": self.threads, "NUM_STREAMS": streams}
        precision = {} if self.int8 else {"INFERENCE_PRECISION_HINT": "f32"}
        model = Core().compile_model(path, "CPU", settings | precision)
        request = cache(lambda thread: model.create_infer_request())
        return lambda ids, mask: request(threading.get_ident()).infer(inputs(ids, mask))[0]


class CTranslate2(Padded):
    def load(self, streams: int) -> Forward:
        path = str(self.folder / ("ct2-int8" if self.int8 else "ct2"))
        threads = {"inter_threads": streams, "intra_threads": self.threads // streams}
        encoder = ctranslate2().Encoder(path, **threads)

        def forward(ids: np.ndarray, mask: np.ndarray) -> Any:
            rows = [row[:length].tolist() for row, length in zip(ids, mask.sum(1), strict=True)]
            return encoder.forward_batch(rows).last_hidden_state

        return forward


class Transformers(Padded):
    """PyTorch in eager mode and float32."""

    def load(self, streams: int) -> Forward:
        import torch
        from transformers import AutoModel

        torch.set_num_threads(self.threads // streams)
        model = AutoModel.from_pretrained(self.folder / "hf", add_pooling_layer=False)

        def forward(ids: np.ndarray, mask: np.ndarray) -> Any:
            with torch.inference_mode():
                return model(torch.from_numpy(ids), torch.from_numpy(mask)).last_hidden_state

        return forward


class SentenceTransformers:
    def __init__(self, folder: Path, precision: Precision, threads: int) -> None:
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(str(folder / "hf"), device="cpu")

    def embed(self, texts: list[str]) -> np.ndarray:
        return np.asarray(self.model.encode(texts, batch_size=16))


LOADERS: dict[str, Callable[[Path, Precision, int], Encoder]] = {
    "tilewright": Tilewright,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "ctranslate2": CTranslate2,
    "transformers": Transformers,
    "sentence-transformers": SentenceTransformers,
}
