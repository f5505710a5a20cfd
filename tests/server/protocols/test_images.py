"""Images through each protocol's own SDK, as devices save them, and their refusals."""

import base64
import io
import struct
import zlib
from dataclasses import replace

import anthropic
import numpy as np
import pytest
from PIL import Image as Picture
from PIL import PngImagePlugin

import seeing
import tiny
from quickset_engine import Image, Options, RequestError
from quickset_engine.backends import planned_traits
from quickset_engine.checkpoints import open_checkpoint
from quickset_engine.loading.plan import plan_load
from quickset_engine.vision import families, image_format
from quickset_server.chat import attachments, images
from quickset_server.chat.conversation import Chat, message
from quickset_server.chat.probes.template import Template
from quickset_server.config import Config
from quickset_server.http import limits
from seeing import noise, saved
from servers import server_thread

PNG = saved(noise(0))
ROWS = 4 * 7  # that it becomes
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def client(tmp_path_factory, home):
    model = seeing.write_model(tmp_path_factory.mktemp("sees"), "qwen3_vl")
    config = Config(model=model, engine=Options(home=home, drafter="none", disk_cache=0))
    with server_thread(config, scripted=False) as client:
        yield client


def encoded(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/png;base64,{encoded(data)}"


def turn(*parts, role="user", **others):
    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        return {"type": "image_url", "image_url": {"url": url(given)}}

    return {"role": role, "content": [*map(part, parts)], **others}


def prompt(client, *messages):
    return client.http.post("/apply-template", json={"messages": messages}).json()["prompt"]


def test_the_card_says_that_it_sees(client):
    assert client.openai.models.list().data[0].input_modalities == ["text", "image"]


def test_the_three_protocols_show_the_model_the_same(client):
    options = {"model": "any", "temperature": 0}
    chat = client.chat([turn(PNG, "What?")], max_tokens=16, temperature=0)
    text = client.chat([turn("What?")], max_tokens=1)
    assert chat.usage.prompt_tokens == text.usage.prompt_tokens + ROWS + 2
    other = client.chat([turn(saved(noise(1)), "What?")], max_tokens=16, temperature=0)
    assert other.choices[0].message.content != chat.choices[0].message.content

    parts = [
        {"type": "input_image", "image_url": url(PNG)},
        {"type": "input_text", "text": "What?"},
    ]
    response = client.openai.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=16, **options
    )
    source = {"type": "base64", "media_type": "image/png", "data": encoded(PNG)}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    reply = anthropic.Anthropic(base_url=client.url, api_key="unused").messages.create(
        messages=[{"role": "user", "content": blocks}],
        max_tokens=16,
        model="any",
        extra_body={"temperature": 0},
    )
    assert response.output_text == reply.content[0].text == chat.choices[0].message.content
    assert response.usage.input_tokens == chat.usage.prompt_tokens

    following = client.openai.responses.create(
        input="More", previous_response_id=response.id, max_output_tokens=16, **options
    )
    assert following.usage.input_tokens_details.cached_tokens >= chat.usage.prompt_tokens


def test_tools_return_images(client):
    def count(path, **body):
        return client.http.post(path, json=body | {"model": "any"}).json()["input_tokens"]

    def counts(chat, output, content):
        called = {"role": "assistant", "tool_calls": [CALL]}
        result = {"role": "tool", "tool_call_id": "call_1", "content": chat}
        item = {"type": "function_call_output", "call_id": "call_1", "output": output}
        block = {"type": "tool_result", "tool_use_id": "call_1", "content": content}
        return np.array(
            [
                count("/v1/chat/completions/input_tokens", messages=[turn("Hi"), called, result]),
                count("/v1/responses/input_tokens", input=[item]),
                count("/v1/messages/count_tokens", messages=[{"role": "user", "content": [block]}]),
            ]
        )

    seen = counts(
        turn(PNG)["content"],
        [{"type": "input_image", "image_url": url(PNG)}],
        [{"type": "image", "source": {"type": "base64", "data": encoded(PNG)}}],
    )
    assert (seen - counts("", "", "")).tolist() == [ROWS + 2] * 3


def test_text_stays_text_beside_images(client):
    shown = prompt(client, turn(PNG, role="system"), turn("a<image>", PNG, "b"))
    assert attachments.UNSEEN_ATTACHMENT in shown
    assert f"a<image><fake_token_around_image>{'<image>' * ROWS}<end_of_image>b" in shown
    assert client.chat([turn("a<image>", PNG)], max_tokens=1).choices


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (url(PNG[: len(PNG) // 2]), "is damaged"),
        (url(saved(noise(0), "JPEG")[:900]), "is damaged"),
        (url(saved(noise(0), "PPM")), "is not a PNG, JPEG, WebP, GIF"),
        (url(claiming(12_000, 12_000)), "has more than 120,000,000 pixels"),
        (url(claiming(90_000, 90_000)), "has more than 120,000,000 pixels"),
        (url(saved(noise(0, 900, 2))), "has a shape that this model cannot take"),
        ("data:image/png;base64,é", "is not valid base64"),
        ("{server}/health", "never fetches a URL"),
        ("file://{file}", "never fetches a URL or opens a file"),
        ("{file}", "never fetches a URL or opens a file"),
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_refused_by_name(client, tmp_path, given, cause):
    (file := tmp_path / "picture").write_bytes(PNG)
    bad = {"type": "image_url", "image_url": {"url": given.format(server=client.url, file=file)}}
    reply = client.post(messages=[turn(PNG), {"role": "user", "content": [bad]}], stream=True)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith("image 2, in a user's message, ")
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("data", "count", "cause"),
    [(saved(noise(0, 1, 1)), 501, "more than 500"), (claiming(9_000, 9_000), 30, "together")],
    ids=["count", "pixels"],
)
def test_totals_are_bounded_before_anything_is_decoded(client, data, count, cause):
    reply = client.post(messages=[turn(*[data] * count)])
    assert reply.status_code == 400
    assert cause in reply.text


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_bare_base64_is_taken(client, kind):
    bare = {"type": "image_url", "image_url": encoded(saved(noise(0), kind))}
    assert prompt(client, {"role": "user", "content": [bare]}) == prompt(client, turn(PNG))


def test_a_picture_is_read_as_a_viewer_shows_it():
    def shown(picture, kind="PNG", **options):
        return np.array(Image(saved(picture, kind, **options)).decode()).astype(int)

    exif, picture = Picture.Exif(), noise(0)
    exif[0x112] = 6
    for kind in "PNG", "WEBP":
        upright = shown(picture.rotate(90, expand=True), kind, exif=exif, lossless=True)
        assert (upright == np.array(picture)).all()
    assert Image(saved(picture, "JPEG", exif=exif)).measure() == (56, 32)

    def colour(mode, value, kind="PNG", **options):
        return shown(Picture.new(mode, (8, 8), value), kind, **options)[0, 0].tolist()

    assert colour("RGBA", (0, 0, 0, 0)) == colour("LA", (0, 0)) == [255] * 3
    assert colour("P", 0, "GIF", transparency=0) == [255] * 3
    assert colour("L", 100) == colour("I;16", 100 << 8) == [100] * 3
    assert colour("CMYK", (0, 255, 255, 0), "JPEG") == pytest.approx([255, 0, 0], abs=2)
    later = {"save_all": True, "append_images": [Picture.new("RGB", (8, 8), "blue")]}
    assert colour("RGB", "red", "GIF", **later) == [255, 0, 0]
    assert colour("RGB", "red", "MPO", **later) == pytest.approx([255, 0, 0], abs=2)


def pixels(data):
    return np.array(Image(data).decode())


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "AVIF"])
def test_other_formats_are_shown(kind):
    data = saved(noise(0), kind)
    assert (pixels(data) == np.array(Picture.open(io.BytesIO(data)).convert("RGB"))).all()


@pytest.mark.parametrize("kind", [np.float32, np.int32])
def test_a_tiff_of_measurements_is_stretched_from_black_to_white(kind):
    data = saved(Picture.fromarray(np.array([[-1, 0, 4]], kind)), "TIFF")
    assert pixels(data)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_garbled_metadata_does_not_hide_a_picture(kind):
    clean = pixels(saved(noise(0), kind))
    for block in b"garbage!", b"II*\0", b"MM\0*\0\0\0\x08\xff\xff" + b"\xff" * 20:
        assert (pixels(saved(noise(0), kind, exif=b"Exif\0\0" + block)) == clean).all()


def test_an_editors_long_history_does_not_hide_a_picture():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<rdf:li>a layer</rdf:li>" * 200_000, zip=True)
    assert (pixels(saved(noise(0), pnginfo=notes)) == pixels(PNG)).all()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_file_may_lack_its_end_marker_but_none_of_its_picture(progressive):
    whole = saved(noise(0), "JPEG", progressive=progressive)
    for cut in 1, 2:
        assert (pixels(whole[:-cut]) == pixels(whole)).all()
    for cut in range(8, 300, 17):
        with pytest.raises(RequestError, match="is damaged"):
            pixels(whole[:-cut])
    assert (pixels(PNG[:-12]) == pixels(PNG)).all()


def test_an_image_may_come_as_a_file_or_as_ollama_sends_it(client):
    file = {"type": "file", "file": {"filename": "a.png", "file_data": url(PNG)}}
    wrapped = base64.encodebytes(PNG).decode()
    escaped = url(PNG).replace("+", "%2B").replace("=", "%3D")
    turns = [{"role": "user", "content": [file, {"type": "text", "text": "What?"}]}]
    turns += [{"role": "user", "content": "What?", "images": [i]} for i in (wrapped, escaped)]
    assert {prompt(client, given) for given in turns} == {prompt(client, turn(PNG, "What?"))}


@pytest.mark.parametrize("bad", [b"junk", PNG[:200], saved(noise(0, 900, 2))], ids=range(3))
def test_an_unreadable_image_in_the_history_becomes_a_line(client, bad):
    called = {"role": "assistant", "tool_calls": [CALL]}
    result = turn(bad, role="tool", tool_call_id="call_1")
    shown = prompt(client, turn(bad, PNG), called, result)
    assert attachments.UNSEEN_ATTACHMENT in shown
    assert attachments.UNSEEN in shown
    assert shown.count("<image>") == ROWS


def test_only_images_may_make_a_body_large(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", len(PNG))
    assert client.post(messages=[turn(PNG, PNG)], max_tokens=1).status_code == 200
    ollama = {"role": "user", "images": [encoded(PNG)] * 2}
    assert client.post(messages=[ollama], max_tokens=1).status_code == 200
    assert client.post(messages=[turn(PNG, "x" * len(PNG))]).status_code == 413


def test_a_template_that_takes_only_parts_is_given_them(tmp_path):
    """SmolVLM's, as first published, which also has no space before a leading image."""
    source = (
        "{% for m in messages %}{{ m.role }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
        "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
        "{% endfor %}|{% endfor %}"
    )
    checkpoint = open_checkpoint(seeing.write_model(tmp_path, "idefics3"))
    checkpoint.tokenizer._tokenizer.chat_template = source
    template, vision = Template(checkpoint.tokenizer), image_format(checkpoint)
    one, text = attachments.attached(url(PNG)), vision.text(Image(PNG))
    chat = Chat(messages=[message("user", f"{one}\nA"), message("user", f"B: \n{one}")])
    chat, attached = images.Images(vision, template).take(chat)
    assert attached.place(template.probe(chat.messages)) == f"user:{text}A|user: B: {text}|"


def test_another_model_makes_room_for_the_tower(tmp_path, home):
    blind = tiny.write_model(tmp_path / "blind", intermediate_size=4096)
    (folder := tmp_path / "sees").mkdir()
    sees = seeing.write_model(folder, "qwen3_vl")
    options = Options(home=home, drafter="none", context=256, disk_cache=0)
    family = image_format(open_checkpoint(sees))
    tower = family.tower_bytes(family.grids(Image(PNG).measure()), planned_traits())
    limit = (
        plan_load(sees, options).memory.peak(256)
        + tower
        + plan_load(blind, options).memory.weights // 2
    )
    config = Config(model=blind, engine=replace(options, memory=limit * 32 // 31), offer=[sees])
    with server_thread(config, scripted=False) as client:

        def cards():
            return [(card.input_modalities, card.loaded) for card in client.openai.models.list()]

        assert cards() == [(["text"], True), (["text", "image"], False)]
        assert "takes no images" in client.post(messages=[turn(PNG)]).text
        assert client.post(model="sees", messages=[turn(PNG)], max_tokens=2).status_code == 200
        assert cards() == [(["text"], False), (["text", "image"], True)]


def test_detail_sets_how_many_tokens_an_image_takes(client, monkeypatch):
    monkeypatch.setitem(families.QWEN_TOKENS, "low", 2)

    def ask(detail):
        part = {"type": "image_url", "image_url": {"url": url(PNG), "detail": detail}}
        return client.post(messages=[{"role": "user", "content": [part]}], max_tokens=1)

    usual, low, high = (ask(detail).json()["usage"] for detail in ("auto", "low", "high"))
    assert low["prompt_tokens"] < usual["prompt_tokens"] == high["prompt_tokens"]
    assert (ask("vast").status_code, "detail must be" in ask("vast").text) == (400, True)


def test_without_thinking_the_makers_other_preset_holds(client, monkeypatch):
    info = replace(client.model.info, without_thinking={"temperature": 0.7, "top_p": 0.8})
    monkeypatch.setattr(client.model, "info", info)
    fields = {"input": "Hi", "max_output_tokens": 1, "reasoning": {"effort": "none"}, "top_p": 0.5}
    reply = client.openai.responses.create(model="any", **fields)
    assert (reply.temperature, reply.top_p) == (0.7, 0.5)
