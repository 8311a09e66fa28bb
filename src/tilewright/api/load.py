"""`tw.load`."""

import os

from tilewright import store
from tilewright.api.encoding import EncoderSettings
from tilewright.api.generating import TextSettings
from tilewright.api.memory import count_pages
from tilewright.api.model import Model
from tilewright.api.options import is_integer
from tilewright.api.precisions import PRECISIONS, Lossless
from tilewright.api.runner import EncoderRunner, ExactWhenShort, Runner
from tilewright.errors import InputError
from tilewright.hardware.resources import thread_count
from tilewright.ir.types import ITEM_BYTES
from tilewright.models.base import Encoder, Generator
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import family_for
from tilewright.progress import Progress, silent
from tilewright.sizes import parse_size


def load(
    name: str | os.PathLike[str],
    precision: str | None = None,
    device: str = "cpu",
    max_context: int | None = None,
    kv_memory: int | str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Open a model by its name on the Hugging Face Hub, or from a folder.

    `precision` is None, which loses nothing, or "int8". `max_context` (tokens per sequence) and
    `kv_memory` (bytes, or a size such as "2GiB") default to what the model allows and what fits.
    """
    precision = precision.lower() if isinstance(precision, str) else precision
    if precision not in list(PRECISIONS):
        raise InputError(
            f"the precision {precision!r} is not supported: use int8, or leave it out for lossless"
        )
    if device != "cpu":
        raise InputError(f"the device {device!r} is not supported: use cpu")
    kv_bytes = None if kv_memory is None else parse_size(kv_memory)

    progress = progress or silent
    # A bad environment variable should fail now, not after a download.
    thread_count()
    store.size_limit()

    checkpoint = Checkpoint(name, progress)
    family = family_for(checkpoint.config)
    text = (
        EncoderSettings.read(checkpoint, family)
        if isinstance(family, Encoder)
        else TextSettings.read(checkpoint.folder)
    )
    limit = family.context
    if max_context is not None and not (is_integer(max_context) and 0 < max_context <= limit):
        raise InputError(
            f"max_context is {max_context!r}, but this model takes 1 to {limit} tokens"
        )

    # Memory is checked before the download by what the config says, and after it by the files.
    chosen = PRECISIONS[precision](checkpoint, family, text.tokenizer, progress)
    stated_type = checkpoint.config.get("dtype", checkpoint.config.get("torch_dtype"))
    count_pages(chosen, ITEM_BYTES.get(str(stated_type), 2), kv_bytes, max_context)
    weights = checkpoint.weights(family.rename)
    item_bytes = chosen.matrices[0].tensors(weights)[0].itemsize
    page_count = count_pages(chosen, item_bytes, kv_bytes, max_context)

    parameters, weight_bytes = chosen.load(weights)
    if isinstance(family, Encoder):
        assert isinstance(text, EncoderSettings)
        if chosen.needs_exact_copy:
            exact, _ = Lossless(checkpoint, family, None, progress).load(weights)
            encoder: EncoderRunner = ExactWhenShort(family, parameters, exact)
        else:
            encoder = EncoderRunner(family, parameters)
        encoder.compile()
        return Model.encoding(checkpoint.name, text, encoder, precision, weight_bytes, max_context)

    assert isinstance(family, Generator) and isinstance(text, TextSettings)
    runner = Runner(family, parameters, chosen.cache_type, page_count)
    runner.compile()
    engine = runner.engine(int(max_context or limit))
    return Model.generating(
        checkpoint.name, text, engine, precision, weight_bytes, runner.cache[0].nbytes
    )
