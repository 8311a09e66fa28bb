"""Small random encoders with their tokenizers, saved by transformers, and texts to give them."""

import json
import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"]
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CONTEXT = 160

PROSE = [
    "The ferry was late again, so we ate our sandwiches on the pier and watched the gulls.",
    "Either party may end this agreement by giving thirty days' notice in writing.",
    "Patients given the lower dose reported fewer headaches (12% against 31%, p < 0.01).",
    "what time does the pharmacy close on sunday",
    "I wanted to love this film, but two hours of mumbling in the dark wore me out.",
    "Yes.",
]
LANGUAGES = [
    "Der Zug nach München fällt heute wegen eines Schneesturms aus.",
    "¿Podrías decirme dónde está la estación de autobuses más cercana?",
    "Вчера вечером мы долго гуляли по набережной и говорили о книгах.",  # noqa: RUF001
    "今天早上下了很大的雨，所以我们把会议改到了下午。",  # noqa: RUF001
    "駅の近くに新しいパン屋さんができました。",
    "ذهبت إلى السوق صباحا واشتريت بعض الفاكهة.",
    "내일은 날씨가 맑으면 산에 갈 거예요.",
]
CODE = [
    "def mean(xs):\n    return sum(xs) / len(xs) if xs else float('nan')\n",
    "for (size_t i = 0; i < n; ++i) { out[i] = a[i] * b[i] + 0x1f; }",
    "SELECT name, COUNT(*) FROM orders WHERE total > 99.5 GROUP BY name ORDER BY 2 DESC;",
    '{"id": 4711, "tags": ["a", "b"], "parent": null}',
]
ODD = [
    "",
    " ",
    "  two  spaces,\ta tab\r\nand a\u00a0hard space\u3000 \n",
    "Éléphant naïve ÅNGSTRÖM İstanbul ﬁne ① e\u0301 ẞ",
    "a\x00b\u200bc\ufeffd\ufffd 🙂👩‍👩‍👧",
    "[CLS] a [MASK] b[SEP][PAD] [UNK] [mask]",
    "<s> a <mask> b</s><pad> c <unk>  <mask>d <|endoftext|> <extra_id_0> e<extra_id_1>",
    "x" * 120 + " don't , isn 't .",
]
TEXTS = PROSE + LANGUAGES + CODE + ODD


def tiny_tokenizer(family):
    """Every character is a token."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = [*letters, *(f"##{letter}" for letter in letters)]
    angled = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]

    def numbered(*tokens):
        return {token: id for id, token in enumerate(tokens)}

    if family == "roberta":
        vocab = numbered(*angled, *sorted(ByteLevel.alphabet()))
        return transformers.RobertaTokenizer(vocab=vocab, merges=[])
    if family == "xlm-roberta":
        vocab = [(token, -1.0) for token in (*angled, "▁", *letters, *string.ascii_uppercase)]
        return transformers.XLMRobertaTokenizer(vocab=vocab)
    if family == "mpnet":
        return transformers.MPNetTokenizer(vocab=numbered(*angled, "[UNK]", *pieces))
    kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
    return kind(vocab=numbered("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces))


def save_encoder(folder, family="bert", labels=0, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 100
    sizes["max_position_embeddings"] = CONTEXT + 2 * (family not in ("bert", "distilbert"))
    if "roberta" in family:
        sizes["type_vocab_size"] = 1
    if labels:
        sizes["num_labels"] = labels
    config = transformers.AutoConfig.for_model(family, vocab_size=270, **sizes | settings)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = kind.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_scale = "norm.weight" in name.lower()
            spread = weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.2
            weight.normal_(float(is_scale), 1.0 if "relative" in name else spread)
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer(family)
    tokenizer.model_max_length = CONTEXT
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **settings):
    path.parent.mkdir(exist_ok=True)
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | settings))
