"""Where setup.sh puts the peers and the models."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
HOME = Path(os.environ.get("PEERS_HOME", Path.home() / ".cache/tilewright-peers"))
MODELS = HOME / "models"

TRAINED = {"smollm2-135m": "SmolLM2-135M", "smollm2-360m": "SmolLM2-360M"}
RANDOM = "llama-3b"
TITLES = TRAINED | {RANDOM: "Llama 3B, random weights"}
