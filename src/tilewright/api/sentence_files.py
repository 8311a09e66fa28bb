"""The files that sentence-transformers adds to a checkpoint, in its older and newer layouts."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from tilewright.errors import InputError, ModelError
from tilewright.models import hub
from tilewright.models.checkpoint import Checkpoint, read_json, read_json_value
from tilewright.models.config import Config

_MODULES = "modules.json"
_MODEL = "config_sentence_transformers.json"
_TRANSFORMER = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
]
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


class Module(NamedTuple):
    kind: str  # the class, without its package if that is sentence-transformers
    path: str
    has_config: bool


class Prompts(NamedTuple):
    named: dict[str, str]
    default_name: str | None

    def choose(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise InputError("give a prompt or a prompt_name, not both")
            return prompt
        name = self.default_name if name is None else name
        if name is not None and name not in list(self.named):
            known = ", ".join(map(repr, self.named)) or "none"
            raise InputError(f"the model has no prompt named {name!r}; it has {known}")
        return "" if name is None else self.named[name]


class SentenceFiles(NamedTuple):
    """A checkpoint without them has no modules, and empty settings."""

    modules: list[Module] | None = None  # those after the transformer
    model: Config = Config({}, _MODEL)
    transformer: Config = Config({})

    @classmethod
    def read(cls, checkpoint: Checkpoint, has_head: bool) -> Self:
        checkpoint.fetch([_MODULES])
        if not (checkpoint.folder / _MODULES).exists():
            return cls()
        model = read_config(checkpoint, _MODEL)
        if has_head and model.get("model_type") != "CrossEncoder":
            return cls()
        first, *modules = _read_modules(checkpoint.folder)
        if first.kind != "Transformer" or first.path:
            raise unsupported(first, "first")
        if has_head and modules:
            raise unsupported(modules[0], "after a classifier")
        configs = (read_config(checkpoint, file) for file in _TRANSFORMER)
        transformer = next((config for config in configs if config.values), Config({}))
        _check_transformer(transformer, has_head)
        return cls(modules, model, transformer)

    def prompts(self, usual_names: tuple[str, ...]) -> Prompts:
        """`usual_names` are there even if the checkpoint leaves them out."""
        saved = self.model.get("prompts", {})
        if not isinstance(saved, dict):
            self.model.require("prompts")
        named = {name: Config(saved, _MODEL).text(name, "") for name in (*usual_names, *saved)}
        self.model.require("default_prompt_name", *named)
        return Prompts(named, self.model.get("default_prompt_name"))

    def max_length(self) -> int | None:
        return self.transformer.integer("max_seq_length", None)


def settings_files(folder: Path) -> list[Path]:
    """Every file of a checkpoint that loading may read, but for its main weights."""
    names = [*hub.SMALL_FILES, *hub.BARE_VOCABULARY, _MODULES, _MODEL, *_TRANSFORMER]
    if (folder / _MODULES).is_file():
        paths = filter(None, (module.path for module in _read_modules(folder)))
        names += [f"{path}/{name}" for path in paths for name in ("config.json", hub.WEIGHTS)]
    return [folder / name for name in names if name != hub.INDEX and (folder / name).is_file()]


def read_config(checkpoint: Checkpoint, file: str, optional: bool = True) -> Config:
    checkpoint.fetch([file])
    return Config(read_json(checkpoint.folder / file, optional), file)


def unsupported(module: Module, place: str) -> ModelError:
    folder = f" in {module.path}" if module.path else ""
    return ModelError(
        f"{_MODULES} puts {module.kind}{folder} {place}, which Tilewright does not implement"
    )


def _read_modules(folder: Path) -> list[Module]:
    path = folder / _MODULES
    entries = read_json_value(path)
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise ModelError(f"{path} does not hold a list of modules")
    modules = []
    for entry in entries:
        kind, place = Config(entry, _MODULES).text("type"), Config(entry, _MODULES).text("path")
        if place.startswith("/") or ".." in place.split("/"):
            raise ModelError(f"{path} names {place!r}, which is not inside its folder")
        is_standard = kind.startswith("sentence_transformers.")
        # Asking for a file that the older layout never has would fail offline.
        has_config = kind != "sentence_transformers.models.Normalize"
        modules.append(Module(kind.rpartition(".")[2] if is_standard else kind, place, has_config))
    return modules


def _check_transformer(config: Config, has_head: bool) -> None:
    """Refuse the settings that would change what goes into the transformer, or comes out."""
    task = "sequence-classification" if has_head else "feature-extraction"
    config.require("transformer_task", task)
    text: dict[str, Any] = {"method": "forward", "method_output_name": _OUTPUTS[task]}
    config.require("modality_config", {"text": text})
    for name in ("model", "tokenizer", "config"):
        config.require(f"{name}_args", {})
    for name in ("model", "processor", "config", "processing"):
        config.require(f"{name}_kwargs", {})
    for name in ("tokenizer_name_or_path", "query_length", "document_length", "query_expansion"):
        config.require(name)
