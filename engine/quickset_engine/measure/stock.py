"""Stock mlx-lm, as a rival in the same process."""

import time
from collections.abc import Iterator, Sequence

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_sampler

from ..loading.loaded import LoadedModel
from ..models.build import lazy_module
from ..request import Request, Timings, ms_since
from .benchmark import Reply


class Stock:
    """mlx-lm's own modules, caches and decoding loop, with none of Quickset's ops."""

    def __init__(self, model: LoadedModel) -> None:
        self._module = lazy_module(model.checkpoint)
        # It borrows the arrays that are loaded already, since a second copy might not fit.
        own = dict(tree_flatten(self._module.parameters()))
        loaded = tree_flatten(model.target.module.parameters())
        self._module.load_weights([pair for pair in loaded if pair[0] in own], strict=False)
        mx.eval(self._module.parameters())

    def run(self, requests: Sequence[Request]) -> list[Reply]:
        """All have one temperature and one length, and none stops early."""
        replies, start = [Reply([], Timings()) for _ in requests], time.perf_counter()
        for index, token in self._generate(requests):
            tokens, timings = replies[index].tokens, replies[index].timings
            tokens.append(token)
            timings.ttft_ms = timings.ttft_ms or ms_since(start)
            timings.decode_ms = ms_since(start) - timings.ttft_ms
        return replies

    def _generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, int]]:
        first, *others = requests
        sampler = make_sampler(first.sampling.temperature)
        settings = {"max_tokens": first.max_tokens, "sampler": sampler}
        if not others:
            for token, _ in generate_step(mx.array(list(first.prompt)), self._module, **settings):
                yield 0, token
            return
        batch = BatchGenerator(self._module, completion_batch_size=len(requests), **settings)
        try:
            ids = batch.insert([list(request.prompt) for request in requests])
            while responses := batch.next_generated():
                yield from ((ids.index(response.uid), response.token) for response in responses)
        finally:
            batch.close()
