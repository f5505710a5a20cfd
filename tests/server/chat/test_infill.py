"""The prompt for filling in the middle, and the tokens that end the middle."""

import pytest
from mlx_lm import tokenizer_utils
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import tiny
from quickset_engine import Vocabulary
from quickset_server.chat.completion import Completion
from quickset_server.chat.dialects import ChatProfile
from quickset_server.chat.plain import PlainPrompter
from quickset_server.chat.templates import Prompter

PREFIX, SUFFIX, MIDDLE, END = "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"


@pytest.fixture(scope="module", params=["normalizer", "metaspace"])
def coder(request, tmp_path_factory):
    """A tokenizer that adds a space as SentencePiece does, in both ways that files say so."""
    pieces = ["▁", "a", ")", "\n", "▁a", "▁)"]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("▁", ")")])
    tokenizer = Tokenizer(model)
    if request.param == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens([*tiny.SPECIALS, PREFIX, SUFFIX, MIDDLE, END])
    tiny.write_tokenizer(folder := tmp_path_factory.mktemp("coder"))
    tokenizer.save(str(folder / "tokenizer.json"))
    loaded = tokenizer_utils.load(folder)
    profile = ChatProfile(loaded, Vocabulary(loaded, 0))
    return tokenizer, PlainPrompter(profile, Prompter(loaded, 100))


@pytest.mark.parametrize(
    ("suffix", "pieces"), [(")", [")"]), (" )", ["▁)"]), ("\n  a", ["\n", "▁", "▁a"])]
)
def test_a_suffix_has_only_its_own_spaces(coder, suffix, pieces):
    tokenizer, prompter = coder
    prompt = prompter.prompt("a", Completion(prompts=["a"], suffix=suffix))
    assert [*map(tokenizer.id_to_token, prompt)] == [PREFIX, "▁a", SUFFIX, *pieces, MIDDLE]


@pytest.mark.parametrize(
    ("text", "suffix", "is_infill"),
    [
        ("a", ")", True),
        ("a", "", True),
        (f"{PREFIX}a{SUFFIX}{MIDDLE}", None, True),
        ("a", None, False),
    ],
)
def test_a_middle_ends_however_it_is_asked_for(coder, text, suffix, is_infill):
    tokenizer, prompter = coder
    completion = Completion(prompts=[text], suffix=suffix)
    ends = prompter.ends(prompter.prompt(text, completion), completion)
    assert (tokenizer.token_to_id(END) in ends) == is_infill
