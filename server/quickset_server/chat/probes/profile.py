"""All that is learnt about a model when it is loaded."""

import re
from dataclasses import replace
from typing import Any

from quickset_engine.api import Vocabulary

from ..control import ControlTokens
from ..conversation import message
from ..formats.format import Format
from .calls import learn_format
from .known import known_format
from .quirks import learn_quirks, loop
from .template import ABOUT, TEXT, TOOLS, USER, Template
from .thoughts import learn_thinking


class ChatProfile:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        self.tags = {text: i for text, i in self.added.items() if re.search(r"[^\w\s]", text)}
        self.special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self.template = template = Template(tokenizer)
        self.shows_tools = ABOUT in template.probe([USER], TOOLS)
        documents = [{"title": TEXT, "text": ABOUT}]
        self.shows_documents = ABOUT in template.probe([USER], documents=documents)
        self.is_harmony = "<|channel|>" in template.source
        self.quirks = learn_quirks(template)
        self.thinking = learn_thinking(template, self.quirks, tokenizer)
        self.thinks = self.thinking.thinks
        self.format = self._format()
        if self.format and self.format.head.endswith("functions.") and not self.quirks.calls:
            self.quirks = replace(self.quirks, ids="named in turn")
        self.plain = template.probe([USER, message("assistant", TEXT), USER])  # its turns' tags
        used = [template.source, self.plain, template.probe(loop(self.quirks, [{}]), TOOLS)]
        used += [
            self.thinking.opener,
            self.thinking.closer,
            self.format.text if self.format else "",
        ]
        self.control = ControlTokens(tokenizer, " ".join(used))

    def _format(self) -> Format | None:
        """None if the model has no format of its own, as far as its template tells."""
        ends = {text for text, i in self.added.items() if i in self.tokenizer.eos_token_ids}
        form = None
        # A template that shows no tools and misplaces text has calls only as a leftover.
        if self.quirks.calls and (self.shows_tools or self.quirks.preamble):
            form = learn_format(self.template, self.quirks, ends, self.thinking.closer)
        if not form and self.shows_tools:
            form = known_format(self.template.source, self.added)
        if form and (form.stop in ends or form.stop not in self.added):
            form = replace(form, stop="")
        return form
