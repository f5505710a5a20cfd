"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's ids."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gguf import TokenType
from mlx_lm import utils
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from ...errors import LoadError
from .file import Metadata

# How each kind of vocabulary cuts a text into words before it merges their bytes.
SHORT_FORMS = r"'s|'t|'re|'ve|'m|'ll|'d"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = rf"{LEAD}(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)"
GPT2 = rf"{SHORT_FORMS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)"


def _words(letters: str, digits: int) -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{SHORT_FORMS})|{LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{others}|{SPACES}"


def _cased_words(ending: str, digits: int) -> str:
    return rf"{CASED}{ending}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


LLAMA3 = "llama3", "llama-v3", "llama-bpe", "falcon3"
TEKKEN = "tekken", "pixtral"
CUTS = {
    **dict.fromkeys([*LLAMA3, "dbrx", "smaug-bpe"], (_words(r"\p{L}", 3),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (_words(r"\p{L}", 1),)),
    "qwen35": (_words(r"\p{L}\p{M}", 1),),
    **dict.fromkeys(TEKKEN, (_cased_words("", 1),)),
    **dict.fromkeys(["gpt-4o", "llama4"], (_cased_words(f"(?i:{SHORT_FORMS})?", 3),)),
    **dict.fromkeys(["smollm", "refact", "starcoder"], (r"\p{N}", GPT2)),
    **dict.fromkeys(["gpt-2", "phi-2", "olmo", "granite-docling"], (GPT2,)),
}
# A file names one end of a reply, and these end one too.
ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
ENDS |= {"<end_of_turn>", "<eos>", "</s>", "<|return|>", "<|call|>"}
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
ADDED = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN
PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPACE = "▁"


def require_support(metadata: Metadata, name: str) -> None:
    kind, cuts = (metadata.get(PREFIX + key) for key in ("model", "pre"))
    if kind != "llama" and not (kind == "gpt2" and cuts in CUTS):
        raise LoadError(
            f"{name} has a tokenizer of the kind {kind} ({cuts}), which Quickset does not read from"
            " GGUF. Use a newer conversion, or the model's safetensors"
        )


def load_tokenizer(metadata: Metadata, system: str = "") -> Any:
    """Return it in mlx-lm's wrapper. `system` opens each chat that has no system message."""
    own = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
    tokens = list(own["tokens"])
    vocab = {token: index for index, token in enumerate(tokens)}
    named = {
        f"{role}_token": tokens[index]
        for role, key in ROLES.items()
        if 0 <= (index := own.get(f"{key}_token_id", -1)) < len(tokens)
    }
    is_spm = own["model"] == "llama"
    tokenizer = _sentencepiece(own, vocab, named) if is_spm else _byte_level(own, vocab)
    ends = _ends(own, vocab)
    is_phi3 = re.search("phi-?3", metadata.get("general.name", "").lower())
    for index, (token, kind) in enumerate(zip(tokens, own.get("token_type", ()), strict=False)):
        if kind in ADDED or index in ends:
            is_special = kind != TokenType.USER_DEFINED or index in ends
            strips = bool(is_phi3) and token not in ("<unk>", "<s>", "<|endoftext|>")
            added = AddedToken(token, normalized=False, special=is_special, rstrip=strips)
            (tokenizer.add_special_tokens if is_special else tokenizer.add_tokens)([added])
    adds_bos = own.get("add_bos_token", is_spm or own.get("pre") in (*LLAMA3, *TEKKEN))
    if adds_bos and (bos := named.get("bos_token")):
        tokenizer.post_processor = TemplateProcessing([bos, "$A"], None, [(bos, vocab[bos])])
    settings = {"tokenizer_class": "TokenizersBackend", **named, **_templates(metadata, system)}
    with TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json", pretty=False)
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        return utils.load_tokenizer(Path(folder), {"trust_remote_code": False}, sorted(ends))


def _byte_level(own: Metadata, vocab: dict[str, int]) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(BPE(vocab, merges, ignore_merges=own["pre"] in (*LLAMA3, *TEKKEN)))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in CUTS[own["pre"]]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(own: Metadata, vocab: dict[str, int], named: dict[str, str]) -> Tokenizer:
    """The file has no merges: any two pieces join if they spell a third, the best scored first."""
    scores = own["scores"].tolist()
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=lambda token: -scores[vocab[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    tokenizer = Tokenizer(BPE(vocab, merges, unk_token=named.get("unk_token"), byte_fallback=True))
    adds_space = own.get("add_space_prefix", True)
    prefix = [normalizers.Prepend(SPACE)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * adds_space])
    return tokenizer


def _ends(own: Metadata, vocab: dict[str, int]) -> set[int]:
    """In gpt-oss, <|end|> only ends one message of a reply. In a byte-level one, </s> is HTML."""
    unwanted = {"<|end|>"} if "<|return|>" in vocab else set()
    kinds = own.get("token_type", ())
    known = {vocab[end] for end in ENDS - unwanted if end in vocab}
    known = {i for i in known if i < len(kinds) and kinds[i] in ADDED}
    stated = {own.get(f"{role}_token_id", -1) for role in ("eos", "eot", "eom")}
    return {i for i in known | stated if i >= 0} - {vocab[end] for end in unwanted if end in vocab}


def _templates(metadata: Metadata, system: str) -> dict[str, Any]:
    message = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    opening = (
        "{% if not messages or messages[0].role != 'system' %}"
        f"{{% set messages = [{message}] + messages %}}{{% endif %}}"
    )
    templates = [
        {"name": key[len(TEMPLATE) + 1 :] or "default", "template": opening * bool(system) + text}
        for key, text in metadata.items()
        if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")
    ]
    if not templates:
        return {}
    return {"chat_template": templates if templates[1:] else templates[0]["template"]}
