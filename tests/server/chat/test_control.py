"""Control tokens in a tokenizer of SentencePiece's kind, where a text's start gets a space."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from quickset_engine import Vocabulary
from quickset_server.chat.control import ControlTokens


@pytest.fixture(scope="module")
def tokenizer():
    pieces = ["<s>", "</s>", "<td>", "▁", *string.printable[:94], "</"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    model = models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [("<", "/")], byte_fallback=True
    )
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(["<s>", "</s>", "[INST]"])
    backend.add_tokens(["<td>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def test_a_broken_token_is_tokenised_as_any_other_text(tokenizer):
    control = ControlTokens(tokenizer, "")
    tokens = control.encode(control.settled(f"<s>[INST]{control.marked('a</s> <td>')}</s>"))
    expected = ["<s>", "[INST]", "a", "</", "s", ">", "▁", "<td>", "</s>"]
    assert tokenizer.convert_ids_to_tokens(tokens) == expected


def test_a_string_under_a_grammar_may_hold_a_token_that_is_only_html(tokenizer):
    class Wrapped:
        backend_tokenizer, eos_token_ids = tokenizer.backend_tokenizer, (tokenizer.eos_token_id,)
        __len__ = staticmethod(tokenizer.__len__)

    allowed = Vocabulary(Wrapped(), 0).grammar("start: /.+/").new_guide().allowed(())
    assert list(allowed[tokenizer.convert_tokens_to_ids(["<td>", "<s>"])]) == [True, False]
