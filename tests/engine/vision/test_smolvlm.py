"""SmolVLM's real weights, through the server."""

import base64

import numpy as np
import pytest
from PIL import Image as Picture

from quickset_engine import Options
from quickset_server.config import Config
from seeing import saved
from servers import server_thread

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Of transformers 5.27 in float32, with its own processor. Quickset runs in bfloat16.
PROMPT_TOKENS, LOGPROBS = 347, {" Red": -0.292, " and": -0.02, " blue": -0.296}


@pytest.mark.cpu_kernels
def test_it_answers_as_transformers_does_and_reads_an_image_once(home):
    pixels = np.full((64, 256, 3), 255, np.uint8)
    pixels[8:56, 8:56], pixels[8:56, 180:228] = (200, 0, 0), (0, 0, 200)
    url = f"data:image/png;base64,{base64.b64encode(saved(Picture.fromarray(pixels))).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}]
    parts += [{"type": "text", "text": "Which colours do the squares have?"}]
    messages = [{"role": "user", "content": parts}]
    config = Config(model=MODEL, engine=Options(home=home, drafter="lookup", rows=8, disk_cache=0))
    with server_thread(config, scripted=False) as client:
        reply = client.chat(messages, temperature=0, logprobs=True, max_tokens=8)
        assert reply.usage.prompt_tokens == PROMPT_TOKENS
        logprobs = {entry.token: entry.logprob for entry in reply.choices[0].logprobs.content}
        assert logprobs == pytest.approx(LOGPROBS, abs=0.1)
        messages += [reply.choices[0].message, {"role": "user", "content": "How many are there?"}]
        usage = client.chat(messages, max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens >= PROMPT_TOKENS
