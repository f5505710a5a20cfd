"""A screenshot through SmolVLM: the cold time to the first token, and a follow-up's.

    python benchmarks/images.py [--transformers PYTHON]

PYTHON is an interpreter with torch, transformers and Pillow, which then gets the same prompt.
Both have their weights loaded and have seen another picture before they are timed.
"""

import argparse
import io
import subprocess
import sys
import time

from PIL import Image, ImageDraw, ImageFont

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, FOLLOW_UP = "Describe this image.", "What does the text say?"


def screenshot(height: int) -> Image.Image:
    picture = Image.new("RGB", (1280, height), "white")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((80, 40, 280, 240), "red")
    draw.text((360, 90), "Build failed: 3 errors", "black", ImageFont.load_default(80))
    return picture


def time_quickset(height: int) -> float:
    import quickset_engine as quickset

    def ask(engine: quickset.Engine, picture: Image.Image, *turns: str) -> tuple[float, list[int]]:
        picture.save(file := io.BytesIO(), "PNG")
        start, image = time.perf_counter(), quickset.Image(file.getvalue())
        text = engine.tokenizer.apply_chat_template(
            messages(*turns), add_generation_prompt=True, tokenize=False
        )
        text = text.replace("<image>", engine.info.vision.text(image))
        request = quickset.Request(
            engine.tokenizer.encode(text, add_special_tokens=False),
            images=[image],
            sampling=quickset.Sampling(temperature=0),
            max_tokens=48,
            arrival=start,
        )
        updates = list(engine.generate(request))
        last, reply = updates[-1], [token for update in updates for token in update.tokens]
        print(
            f"  {len(request.prompt)} prompt tokens, {last.cached_tokens} cached,"
            f" {last.timings.tokens_per_round:.2f} tokens per round:"
            f" {engine.tokenizer.decode(reply)!r}"
        )
        return last.timings.ttft_ms / 1e3, reply

    engine = quickset.Engine(MODEL, quickset.Options(drafter="lookup", rows=8, disk_cache=0))
    ask(engine, screenshot(100), QUESTION)
    cold, reply = ask(engine, screenshot(height), QUESTION)
    said = engine.tokenizer.decode(reply, skip_special_tokens=True).strip()
    warm, _ = ask(engine, screenshot(height), QUESTION, said, FOLLOW_UP)
    plain = quickset.Engine(engine.model)  # with a prefix store of its own
    plain.planner.drafters = []
    is_same = ask(plain, screenshot(height), QUESTION)[1] == reply
    print(f"The same tokens with speculation off and on: {is_same}")
    print(f"Quickset: {cold:.2f} s cold, and {warm:.3f} s ({warm / cold:.1%}) for a follow-up")
    return cold


def time_transformers(height: int, dtype: str) -> float:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    processor = AutoProcessor.from_pretrained(MODEL)
    text = processor.apply_chat_template(messages(QUESTION), add_generation_prompt=True)
    for picture, splits in (screenshot(100), False), (screenshot(height), True):
        start = time.perf_counter()
        inputs = processor([picture], text, do_image_splitting=splits, return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1)
    return time.perf_counter() - start


def messages(first: str, *others: str) -> list[dict[str, object]]:
    contents = [[{"type": "text", "text": text}] for text in (first, *others)]
    contents[0].insert(0, {"type": "image"})
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument("--height", type=int, default=800, help="of a screenshot 1280 wide")
    parser.add_argument("--dtype", help=argparse.SUPPRESS)  # it is that other interpreter
    args = parser.parse_args()
    if args.dtype:
        print(time_transformers(args.height, args.dtype))
        return
    cold = time_quickset(args.height)
    for dtype in ("bfloat16", "float32") if args.transformers else ():
        command = [args.transformers, sys.argv[0], f"--height={args.height}", f"--dtype={dtype}"]
        theirs = float(subprocess.check_output(command).split()[-1])
        print(
            f"transformers in {dtype}: {theirs:.2f} s, which makes a ratio of {cold / theirs:.2f}"
        )


if __name__ == "__main__":
    main()
