"""Where setup.sh puts the peers and the models."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
HOME = Path(os.environ.get("PEERS_HOME", Path.home() / ".cache/tilewright-peers"))
MODELS = HOME / "models"

SMOLLM = {"smollm2-135m": "SmolLM2-135M", "smollm2-360m": "SmolLM2-360M"}
TRAINED = SMOLLM | {"gpt2": "GPT-2"}  # the decoders that have peers
MIXTURES = {"qwen3-moe": "Qwen3-30B-A3B, 2 layers", "mixtral": "Mixtral-8x7B, 1 layer"}
LARGE = "llama-3b"
RANDOM = {LARGE: "Llama 3B, random weights"} | MIXTURES
TITLES = TRAINED | RANDOM | {"minilm": "MiniLM", "bert-base": "BERT-base", "t5-small": "t5-small"}
