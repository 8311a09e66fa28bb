"""Every rank runs this. The first saves what each model gives, beside its checkpoint."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

TOKENS = np.random.default_rng(0).integers(2, 200, size=300).tolist()
TEXTS = ["a b c", "the ferry was late again, so we ate our sandwiches on the pier"]


def results(model, length=300):
    if "embed" in model.abilities:
        with ThreadPoolExecutor(3) as threads:
            values = list(threads.map(model.embed, [TEXTS, TEXTS[::-1], TEXTS[:1] * 2] * 4))
        return {"values": values, "tokens": []}
    given = {"decoder_ids": TOKENS[:40]} if model.engine.start_token is not None else {}
    values = model.logits(TOKENS[:length], **given)
    if length < 300:
        return {"values": values, "tokens": []}
    prompts = [TOKENS[:count] for count in (70, 3, 9, 66, 1)]
    answers = model.generate(prompts, max_new_tokens=6, ignore_eos=True, temperature=0)
    answers.append(model.generate(TOKENS[:67], max_new_tokens=6, ignore_eos=True, num_beams=3))
    return {"values": values, "tokens": [answer.token_ids for answer in answers]}


if __name__ == "__main__":
    from tilewright.api.parallel.arrangement import Arrangement
    from tilewright.api.parallel.loading import joined
    from tilewright.distributed import experts
    from tilewright.distributed.world import own_world

    experts.LEAST_GAIN = 0  # so that they move at every look
    for out, arrangement, settings in json.loads(Path(sys.argv[1]).read_text()):
        model = joined(own_world(), Arrangement(*arrangement), 1 << 20, settings)
        if own_world().rank == 0:
            found, own = results(model, 9 if "device" in settings else 300), model.ranks.rank
            taken = sum((layer.taken for layer in own.experts), np.zeros(arrangement[0]))
            np.savez(out, **found, weight_bytes=own.weight_bytes, taken=taken)
            model.ranks.close()
