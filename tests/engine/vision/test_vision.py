"""Models that see, held to mlx-vlm's logits, and images in the engine's caches and memory."""

import functools
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.utils import load_model

import seeing
from drafting import FIXTURES, stored
from helpers import floats, random_tree, run
from quickset_engine import Engine, Image, Options, Request, RequestError, Sampling
from quickset_engine.backends import GPU, Backend
from quickset_engine.loading.loaded import LoadedModel
from quickset_engine.models import Segment

WIDE, TALL, OTHER = (
    Image(seeing.saved(picture))
    for picture in (seeing.noise(0), seeing.noise(1, 24, 40), seeing.noise(2))
)
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda *a: seeing.write_model(tmp_path_factory.mktemp("sees"), *a))


@pytest.fixture(scope="module")
def load(folder, home, best_backend):
    def make(family, bits=None, backend=best_backend, **options):
        options = Options(**{"home": home, "drafter": "none", "disk_cache": 0} | options)
        return LoadedModel.load(folder(family, bits), options, backend)

    return make


def prompt_of(model, *parts):
    vision = model.info.vision
    texts = (vision.frame.format(vision.text(p)) if isinstance(p, Image) else p for p in parts)
    return model.tokenizer.encode("".join(texts), add_special_tokens=False)


def ask(engine, *parts, sampling=GREEDY, **fields):
    images = [part for part in parts if isinstance(part, Image)]
    fields = {"max_tokens": 12, "ignore_eos": True, "images": images, "sampling": sampling} | fields
    return run(engine, prompt_of(engine.model, *parts), **fields)


def oracle(model, images):
    """mlx-vlm's logits after any tokens, each time from a single pass over all of them."""
    stock, family = load_model(model.checkpoint.path), model.tower.family
    kind, tiles = stock.config.model_type, [t for i in images for t in family.prepare(i.decode())]
    if kind.startswith("qwen"):
        inputs = {key: mx.concatenate([mx.array(t[key]) for t in tiles]) for key in tiles[0]}
    elif kind == "gemma4":
        inputs = {"pixel_values": [mx.array(tile) for tile in tiles]}
        layers = stock.language_model.model
        plain = layers._make_masks

        def masks(h, cache, kinds=None):
            """As in transformers, and unlike in mlx-vlm, only the sliding layers see both ways."""
            both = zip(layers.layers, plain(h, cache, kinds), plain(h, cache), strict=True)
            return [a if layer.layer_type == "sliding_attention" else b for layer, a, b in both]

        layers._make_masks = masks
    else:
        inputs = {"pixel_values": mx.array(np.stack(tiles)[None if kind == "idefics3" else ...])}

    def logits(tokens):
        ids = mx.array([tokens])
        kinds = (
            {"mm_token_type_ids": (ids == seeing.PAD).astype(mx.int32)} if kind == "gemma4" else {}
        )
        return floats(stock(ids, **inputs, **kinds).logits[0])

    return logits


CASES = [(family, None, False) for family in seeing.FAMILIES]
CASES += [("qwen3_5", 8, True), ("gemma3", None, True)]


@pytest.mark.parametrize(("family", "bits", "as_a_gpu"), CASES)
def test_every_row_of_a_tree_has_mlx_vlms_logits(load, best_backend, family, bits, as_a_gpu):
    backend = Backend() if as_a_gpu else best_backend
    traits = replace(backend.traits, prefill_rows=11)
    model = load(family, bits, replace(backend, traits=traits))
    prompt, engine = prompt_of(model, "Is ", WIDE, " like", TALL, "?"), Engine(model)
    seq = engine.submit(Request(prompt, images=[WIDE, TALL], ignore_eos=True))
    while seq.is_prefilling:
        engine.step()
        assert not seq.error
    seq.commit()
    tree = random_tree(np.random.default_rng(0), 6)
    (ours,) = model.target.forward([Segment(seq.cache, tree, len(tree), shift=seq.shift)])
    theirs = oracle(model, [WIDE, TALL])
    for leaf in set(range(len(tree))) - set(tree.parents):
        path = tree.path(leaf)
        expected = theirs([*prompt, *(tree.tokens[row] for row in path)])[len(prompt) :]
        np.testing.assert_allclose(floats(ours)[path], expected, atol=3e-3)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_the_reply_is_the_same_with_a_drafter_and_beside_another(load, checkpoint, family):
    sampling = Sampling(temperature=0.8, seed=3)
    plain = Engine(load(family))
    expected = [ask(plain, "Look: ", image, "!", sampling=sampling)[0] for image in (WIDE, TALL)]
    engine = Engine(load(family, drafter=checkpoint("llama"), rows=6))
    seqs = []
    for image in WIDE, TALL:
        prompt = prompt_of(engine.model, "Look: ", image, "!")
        fields = {"max_tokens": 12, "ignore_eos": True, "sampling": sampling}
        seqs.append(engine.submit(Request(prompt, images=[image], **fields)))
    while engine.num_running or engine.num_waiting:
        engine.step()
    assert [seq.reply for seq in seqs] == expected
    assert all(seq.timings.mean_rows > 1 for seq in seqs)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("drafter", ["mtp", "dflash"])
def test_a_trained_drafter_works_beside_images(tmp_path, make_engine, drafter):
    family = "qwen3_5" if drafter == "mtp" else "qwen3_vl"
    own, _ = stored(family.removesuffix("_vl"))
    config, _ = seeing.FAMILIES[family]
    sizes = {key: own[key] for key in ("hidden_size", "num_hidden_layers", "head_dim")}
    parts = {"text_config": config["text_config"] | sizes}
    parts["vision_config"] = config["vision_config"] | {"out_hidden_size": own["hidden_size"]}
    model = seeing.write_model(tmp_path, family, dtype=mx.bfloat16, **parts)
    tokens, _, last = ask(make_engine(model, drafter=str(FIXTURES / drafter), rows=8), WIDE, "?")
    assert tokens == ask(make_engine(model, drafter="none"), WIDE, "?")[0]
    assert last.timings.mean_rows > 4


def test_a_pass_that_is_queued_ahead_keeps_the_shift(load):
    queuing = Engine(load("qwen3_vl", backend=Backend(traits=GPU)))
    assert ask(queuing, WIDE, "?")[0] == ask(Engine(load("qwen3_vl")), WIDE, "?")[0]


def test_a_draft_model_reads_the_text_alone(load, folder):
    engine = Engine(load("qwen3_vl", drafter=folder("qwen3_vl", None), rows=4))
    prompt = prompt_of(engine.model, "Look: ", WIDE, "!")
    seq = engine.submit(Request(prompt, images=[WIDE]))
    while not seq.timings.rounds:
        engine.step()
    text = [token for token in prompt if token != seeing.PAD]
    assert seq.drafting["model"].tokens[: len(text)] == text


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_prefix_is_shared_only_behind_the_same_picture(load, family, tmp_path, home):
    (tmp_path / "kernels").symlink_to(home / "kernels")
    model = load(family, home=tmp_path, disk_cache=1 << 26)
    opening, question = "Some words before. ", "What is it? " * 50 + "<|im_end|>"
    engine = Engine(model)
    ask(engine, opening, WIDE, question)
    *_, last = ask(engine, opening, OTHER, question, logprobs=0)
    assert last.cached_tokens <= prompt_of(model, opening, WIDE).index(seeing.PAD)
    engine.save()
    for tier in engine, Engine(model):  # memory, and disk
        model.tower.unload()
        again, _, last = ask(tier, opening, OTHER, question, "And so?")
        assert seeing.PAD not in prompt_of(model, opening, OTHER)[last.cached_tokens :]
        assert not model.tower.nbytes
    assert again == ask(Engine(load(family)), opening, OTHER, question, "And so?")[0]


def test_an_image_is_encoded_again_for_another_scope(load):
    engine, encoded = Engine(load("qwen3_5")), []
    for text, scope in ("One", "ann"), ("Two", "ann"), ("Two", "bob"):
        ask(engine, text, WIDE, "?", scope=scope, max_tokens=1)
        encoded.append(engine.model.tower.encoded)
    assert encoded == [1, 1, 2]


def test_an_images_key_depends_on_the_processors_settings(load):
    model, keys = load("qwen3_5"), set()
    family, prompt = model.tower.family, prompt_of(model, WIDE)
    for changes in {}, {}, {"image_mean": [0.1, 0.2, 0.3]}:
        model.tower.family = changed = type(family)(family.checkpoint)
        changed.settings |= changes
        keys.add(Engine(model).submit(Request(prompt, images=[WIDE])).prefix().tokens.tobytes())
    assert len(keys) == 2


def test_the_tower_loads_at_first_use_and_gives_way_to_caches(load):
    model = load("qwen3_5")
    engine, tower, memory = Engine(model), model.tower, model.memory
    run(engine, [1, 2, 3], max_tokens=1)
    assert not tower.nbytes
    ask(engine, WIDE, "?")
    assert tower.nbytes > tower.family.weight_bytes > 0
    engine.scheduler.limit = memory.for_caches = memory.needed(200) + tower.nbytes // 2
    run(engine, [1] * 200, max_tokens=1)
    assert not tower.nbytes
    with pytest.raises(RequestError, match="beside the vision tower"):
        ask(engine, WIDE, "?")


def test_images_and_placeholders_have_to_agree(load, checkpoint, make_engine):
    engine = Engine(load("qwen3_5"))
    with pytest.raises(RequestError, match="has no place"):
        ask(engine, WIDE, images=[WIDE, TALL])
    with pytest.raises(RequestError, match="more images than were given"):
        ask(engine, WIDE, TALL, images=[WIDE])
    with pytest.raises(RequestError, match="takes no images"):
        run(make_engine(checkpoint(), drafter="none"), [1], images=[WIDE])


def test_a_conversion_without_its_tower_cannot_see(checkpoint, make_engine):
    blind = checkpoint("qwen3_5", vision_config=None)
    config = Path(blind, "config.json")
    config.write_text(
        config.read_text().replace('"vision_config": null', '"vision_config": {"depth": 2}')
    )
    assert make_engine(blind, drafter="none").info.vision is None


def test_no_scope_is_quicker_for_an_image_that_another_has_sent(monkeypatch):
    data, decoded = seeing.saved(seeing.noise(77)), []
    decode = Image.decode
    monkeypatch.setattr(Image, "decode", lambda image: decoded.append(image) or decode(image))
    for scope, count in ("one", 1), ("one", 1), ("other", 2):
        Image(data, scope=scope).measure()
        assert len(decoded) == count


def test_a_reply_goes_on_between_the_towers_layers(load):
    model = load("qwen3_vl")
    expected = ask(Engine(load("qwen3_vl")), WIDE, "what?")[0]
    engine = Engine(model)
    other = engine.submit(Request([1, 2, 3], max_tokens=99, ignore_eos=True))
    engine.step()
    prompt = prompt_of(model, WIDE, "what?")
    seq = engine.submit(Request(prompt, images=[WIDE], max_tokens=12, ignore_eos=True))
    while not model.tower.encoded:
        engine.step()
    assert len(other.reply) > model.checkpoint.config["vision_config"]["depth"]
    while not seq.finish_reason:
        engine.step()
    assert (seq.reply, model.tower.encoded) == (expected, 1)
