"""A model that is only a template and a tokenizer: enough for prompts, grammars and readers."""

import functools
import json
import re
import tempfile
from pathlib import Path

from mlx_lm import tokenizer_utils
from tokenizers import Tokenizer

import tiny
from quickset_engine import Sampling, Vocabulary
from quickset_engine.sampling.sampler import Sampler
from quickset_server.chat.conversation import Chat, message
from quickset_server.chat.dialects import ChatProfile, Reader, dialect_for
from quickset_server.chat.events import Answer
from quickset_server.chat.templates import Prompter

USER = message("user", "Hi")
SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]'
ADDED = r"</?(?:think|tool_call|arg_value|own:\w+)>|~ML~"
TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"


def template(turn="{{ m.content }}", before=TOOLS, reply=""):
    """ChatML, with `turn` for the inside of each message `m`."""
    return (
        f"{before}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{turn}<|im_end|>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{reply}{{% endif %}}"
    )


@functools.cache
class Model:
    def __init__(self, source, tokens=""):
        with tempfile.TemporaryDirectory() as name:
            tiny.write_tokenizer(folder := Path(name), template=source)
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer.add_tokens(sorted(set(re.findall(ADDED, source + tokens))))
            tokenizer.add_special_tokens(sorted(set(re.findall(SPECIAL, source + tokens))))
            tokenizer.save(str(folder / "tokenizer.json"))
            self.tokenizer = tokenizer_utils.load(folder)
        self.profile = ChatProfile(self.tokenizer, Vocabulary(self.tokenizer, 0))
        self._prompter = Prompter(self.tokenizer, 100_000)

    def start(self, messages=(USER,), **fields):
        """The dialect, and the prompt's tokens."""
        dialect = dialect_for(self.profile, Chat(messages=messages, **fields))
        return dialect, self._prompter.chat(dialect)

    def prompt(self, *messages, **fields):
        return self.tokenizer.decode(self.start(*messages, **fields)[1])

    def sampler(self, **fields):
        return Sampler(Sampling(), grammar=self.start(**fields)[0].grammar())

    def forbids(self, reply, **fields):
        """The rest of the reply, from the first token that the grammar forbids."""
        sampler = self.sampler(**fields)
        tokens = self.tokenizer.encode(f"{reply}<|im_end|>")
        for index, token in enumerate(tokens):
            if sampler.guide and not sampler.guide.allowed(())[token]:
                return self.tokenizer.decode(tokens[index:])
            sampler.advance([token])
        return ""

    def read(self, reply, **fields):
        """The thought, the text and the calls, which must not depend on how it is divided."""
        dialect, results = self.start(**fields)[0], []
        for pieces in [reply], reply:
            reader, answer = Reader(dialect.parse), Answer()
            for event in [e for p in pieces for e in reader.feed(p)] + reader.feed("", True):
                answer.add(event)
            calls = [(call.name, json.loads(call.arguments)) for call in answer.calls]
            results.append((answer.reasoning, answer.text, calls))
        assert results[0] == results[1]
        return results[0]
