"""A checkpoint's tokenizer files, read as transformers' AutoTokenizer reads them.

transformers takes little more than the vocabulary from tokenizer.json. The rules around it come
from the tokenizer's class and tokenizer_config.json, and the two often disagree.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tilewright.errors import ModelError
from tilewright.models.checkpoint import read_bytes, read_json

Settings = Mapping[str, Any]


def find_file(folder: Path) -> Path | None:
    """tokenizer.json; or a bare vocabulary, if the rules of its class are known here."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        settings = read_settings(folder)
        kind = _CLASSES.get(settings["tokenizer_class"])
        if kind and kind.bare_file and not settings.get("add_bos_token"):
            path = folder / kind.bare_file
    return path if path.is_file() else None


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, completed by the other files and by the defaults of its class."""
    model = read_json(folder / "config.json", optional=True)
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:  # which replaces these older files
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
        settings["added_tokens"] = read_json(folder / "added_tokens.json", optional=True)
    if "max_len" in settings:
        settings.setdefault("model_max_length", settings["max_len"])
    name = settings.get("tokenizer_class") or model.get("tokenizer_class")
    name = str(name or _USUAL_CLASS.get(str(model.get("model_type")))).removesuffix("Fast")
    if name == "LlamaTokenizer" and model.get("model_type") in ("mistral", "ministral", "mixtral"):
        name = "TokenizersBackend"  # for these, transformers takes tokenizer.json as it is
    defaults = _CLASSES[name].defaults if name in _CLASSES else {}
    return {**defaults, **settings, "tokenizer_class": name}


def read_tokenizer(path: Path, settings: Settings) -> Any:
    """A `tokenizers.Tokenizer` from what `find_file` found."""
    kind = _CLASSES.get(settings["tokenizer_class"])
    content = read_bytes(path)
    try:
        if path.name == "tokenizer.json":
            tokenizer = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        else:
            tokenizer = _from_bare_vocabulary(path, settings)
        _add_declared_tokens(tokenizer, settings)
        tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
        if kind and isinstance(tokenizer.model, kind.model):
            kind.set_rules(tokenizer, settings)
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{path} is damaged: {error}") from None
    return tokenizer


def _from_bare_vocabulary(path: Path, settings: Settings) -> Any:
    if path.name == "vocab.txt":
        unknown = _content(settings.get("unk_token", "[UNK]"))
        tokenizer = tokenizers.Tokenizer(models.WordPiece.from_file(str(path), unk_token=unknown))
        tokenizer.decoder = decoders.WordPiece()
        if tokenizer.token_to_id(unknown) is None:
            raise ModelError(f"{path} lacks {unknown}, its token for unknown words")
    else:
        merges = path.with_name("merges.txt")
        read_bytes(merges)  # the library's error would not name the file
        tokenizer = tokenizers.Tokenizer(models.BPE.from_file(str(path), str(merges)))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_declared_tokens(tokenizer: Any, settings: Settings) -> None:
    """The config has the last word on a token's flags. Other files only add what is missing."""
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    named = [token for key, token in settings.items() if key.endswith("_token")]
    more = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    named += more.values() if isinstance(more, dict) else more
    special = {_content(token): token for token in named if isinstance(token, str | dict)}
    added = {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
    for token, id in settings.get("added_tokens", {}).items():
        if token not in present:
            added.setdefault(id, token)
    wanted = [  # in order, as each new one takes the next id
        _added_token(token, special.pop(_content(token), None) is not None)
        for _, token in sorted(added.items())
    ]
    wanted += [_added_token(token, True) for text, token in special.items() if text not in present]
    tokenizer.add_tokens([each for each in wanted if repr(each) != repr(present.get(each.content))])


def _content(token: str | Settings) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(token: str | Settings, is_special: bool) -> Any:
    details = {} if isinstance(token, str) else token
    flags = {key: details[key] for key in ("lstrip", "rstrip", "single_word") if key in details}
    is_special = is_special or details.get("special", False)
    normalized = details.get("normalized", not is_special)
    return tokenizers.AddedToken(
        _content(token), special=is_special, normalized=normalized, **flags
    )


def _separators(tokenizer: Any, settings: Settings) -> tuple[tuple[str, int], tuple[str, int]]:
    separator, opener = _content(settings["sep_token"]), _content(settings["cls_token"])
    for token in (separator, opener):
        if tokenizer.token_to_id(token) is None:
            raise ValueError(f"it lacks the special token {token}")
    return (separator, tokenizer.token_to_id(separator)), (opener, tokenizer.token_to_id(opener))


def _bert(tokenizer: Any, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=settings.get("strip_accents"),
        lowercase=bool(settings.get("do_lower_case", True)),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(*_separators(tokenizer, settings))


def _mpnet(tokenizer: Any, settings: Settings) -> None:
    _bert(tokenizer, settings)
    tokenizer.post_processor = processors.RobertaProcessing(*_separators(tokenizer, settings))


def _gpt2(tokenizer: Any, settings: Settings) -> None:
    # Other families borrow this class's name, and for them tokenizer.json's own rules hold.
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = bool(settings.get("add_prefix_space"))


def _roberta(tokenizer: Any, settings: Settings) -> None:
    _gpt2(tokenizer, settings)
    tokenizer.post_processor = processors.RobertaProcessing(*_separators(tokenizer, settings))


def _t5(tokenizer: Any, settings: Settings, scheme: str = "always") -> None:
    is_sequence = type(tokenizer.normalizer) is normalizers.Sequence
    steps = tokenizer.normalizer if is_sequence else [tokenizer.normalizer]
    tokenizer.normalizer = next((s for s in steps if isinstance(s, normalizers.Precompiled)), None)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _xlm_roberta(tokenizer: Any, settings: Settings) -> None:
    _t5(tokenizer, settings, "always" if settings.get("add_prefix_space", True) else "never")


def _llama(tokenizer: Any, settings: Settings) -> None:
    if tokenizer.model.byte_fallback:  # SentencePiece
        scheme = "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="never" if settings.get("add_prefix_space") is False else scheme,
            split=False,
        )


class _Class(NamedTuple):
    model: type
    set_rules: Callable[[Any, Settings], None]
    defaults: Settings
    bare_file: str | None = None


_BERT = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_BERT_WITH_TYPES = {**_BERT, "model_input_names": ["input_ids", "token_type_ids"]}
_ROBERTA = {"cls_token": "<s>", "sep_token": "</s>"} | {
    f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")
}
_GPT2 = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_MPNET = {**_ROBERTA, "unk_token": "[UNK]"}
_CLASSES = {
    **{
        f"{name}Tokenizer": _Class(models.WordPiece, _bert, _BERT_WITH_TYPES, "vocab.txt")
        for name in ("Bert", "ConvBert", "Electra", "MobileBert", "SqueezeBert")
    },
    "DistilBertTokenizer": _Class(models.WordPiece, _bert, _BERT, "vocab.txt"),
    "MPNetTokenizer": _Class(models.WordPiece, _mpnet, _MPNET, "vocab.txt"),
    "RobertaTokenizer": _Class(models.BPE, _roberta, _ROBERTA, "vocab.json"),
    "GPT2Tokenizer": _Class(models.BPE, _gpt2, _GPT2, "vocab.json"),
    "LlamaTokenizer": _Class(models.BPE, _llama, {}),
    "T5Tokenizer": _Class(models.Unigram, _t5, {}),
    "XLMRobertaTokenizer": _Class(models.Unigram, _xlm_roberta, {}),
}
_USUAL_CLASS = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "t5": "T5Tokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
