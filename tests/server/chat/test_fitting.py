import pytest

from quickset_engine import RequestError
from quickset_server.chat.fitting import PIECE, check_fits


@pytest.mark.parametrize("word", ["word ", "日本語 "])
def test_tokenising_stops_once_a_text_cannot_fit(word):
    read = []

    def encode(piece):
        read.append(len(piece))
        return piece.split()

    with pytest.raises(RequestError) as refusal:
        check_fits(word * 3_000_000, encode, 100_000, "prompt")
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")
    assert sum(read) <= 100_000 * len(word) + 2 * PIECE
    check_fits(word * 300_000, encode, 300_000, "prompt")  # though cuts split its words
