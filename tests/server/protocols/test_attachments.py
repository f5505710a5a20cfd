"""What is attached reaches the prompt or is refused, in each protocol, on a model of text alone."""

import base64
import io

import pypdf
import pytest
from pypdf.annotations import FreeText
from pypdf.generic import ContentStream, DictionaryObject, NameObject, TextStringObject

from quickset_server.chat import pdf_text
from quickset_server.chat.attachments import UNSEEN, UNSEEN_ATTACHMENT
from quickset_server.protocols import documents
from servers import HELLO

TEXT = "Café: 5 €\nTea"
BINARY = b"PK\3\4\0\0\xff"
ANSWER = {"role": "assistant", "content": "Yes."}
PROTOCOLS = "chat/completions", "responses", "messages"


def names(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def pdf(*texts, repeats=1, password=None, notes=()):
    writer = pypdf.PdfWriter()
    font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in texts:
        page, content = writer.add_blank_page(200, 200), ContentStream(None, writer)
        page[NameObject("/Resources")] = names(Font=names(F=font))
        content.set_data(f"BT /F 9 Tf 9 99 Td ({text}) Tj ET\n".encode() * repeats)
        page.replace_contents(content.flate_encode())
    for note in notes:
        writer.add_annotation(0, note)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def file(protocol, data, media_type="text/plain"):
    encoded = base64.b64encode(data).decode()
    fields = {"filename": "a.x", "file_data": f"data:{media_type};base64,{encoded}"}
    source = {"type": "base64", "media_type": media_type, "data": encoded}
    return {
        "chat/completions": {"type": "file", "file": fields},
        "responses": {"type": "input_file", **fields},
        "messages": {"type": "document", "title": "a.x", "source": source},
    }[protocol]


def send(server, part, *later, protocol=PROTOCOLS[0], **fields):
    turns = [{"role": "user", "content": [part]}, *later]
    body = {"input" if protocol == "responses" else "messages": turns, "max_tokens": 1}
    return server.http.post(f"/v1/{protocol}", json=body | fields)


@pytest.fixture
def reads(monkeypatch):
    read, calls = documents._read_pdf, []
    monkeypatch.setattr(documents, "_read_pdf", lambda data: calls.append(data) or read(data))
    return calls


def test_a_pdf_reaches_the_prompt_and_is_read_once_in_a_scope(server, reads):
    data = pdf("Red fox", "", "Blue hen")
    for protocol in PROTOCOLS:
        send(server, file(protocol, data, "application/pdf"), protocol=protocol)
    pages = "[Page 1]\nRed fox\n\n[Page 2 has no text.]\n\n[Page 3]\nBlue hen"
    assert [f'<document title="a.x">\n{pages}\n</document>' in p for p in server.prompts] == [
        True
    ] * 3
    assert len(reads) == 1
    send(server, file(PROTOCOLS[0], data), user="another")
    assert len(reads) == 2


def test_a_pdf_that_asks_for_endless_work_is_stopped(server, reads, monkeypatch):
    monkeypatch.setattr(documents, "PAGE_S", 0.1)
    part = file(PROTOCOLS[0], pdf("a", repeats=100_000))
    assert "takes too much work" in send(server, part).json()["error"]["message"]
    assert send(server, part, ANSWER, *HELLO).status_code == 200
    assert len(reads) == 1


def test_a_damaged_pdf_is_refused(server):
    assert "is a damaged PDF" in send(server, file(PROTOCOLS[0], pdf("a")[:200])).text


def test_what_a_pdf_holds_beside_its_pages(monkeypatch):
    def text_of(data):
        return pdf_text.text_of(data, 1, 1)

    monkeypatch.setattr(pdf_text.signal, "setitimer", lambda *_: None)
    field = names(Subtype=NameObject("/Widget"), T=TextStringObject("Age"), V=TextStringObject("7"))
    notes = field, FreeText(text="Check", rect=(0, 0, 9, 9))
    assert text_of(pdf("Form", notes=notes)) == "[Page 1]\nForm\nAge: 7\nComment: Check"
    assert text_of(pdf("Open", password="")) == "[Page 1]\nOpen"
    for data, cause in (pdf("a", password="b"), "password"), (pdf(""), "no text"):
        with pytest.raises(pdf_text.Unreadable, match=cause):
            text_of(data)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_text_file_reaches_the_prompt_however_it_was_saved(server, protocol):
    for data in (
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
    ):
        send(server, file(protocol, data, "application/octet-stream"), protocol=protocol)
    assert [f">\n{TEXT}\n</document>" in prompt for prompt in server.prompts] == [True] * 3


@pytest.mark.parametrize(
    "part",
    [
        file(PROTOCOLS[0], TEXT.encode("cp1252"), "text/csv; charset=windows-1252"),
        {"type": "file", "file": {"file_data": base64.b64encode(TEXT.encode("utf-16")).decode()}},
        file(PROTOCOLS[0], f"{TEXT}\0".encode()),
        {"type": "image_url", "image_url": {"url": "data:text/plain,Caf%C3%A9: 5 €%0ATea"}},
        {"type": "file", "source_type": "base64", "data": base64.b64encode(TEXT.encode()).decode()},
    ],
    ids=range(5),
)
def test_other_ways_to_send_a_text_file(server, part):
    send(server, part)
    assert TEXT in server.prompts[0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "no sound"),
        ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AA"}}, "or video"),
        ({"type": "image", "source": {"data": "AAAA"}}, "takes no images"),
        ({"type": "input_file", "file_id": "file-1"}, "never fetches"),
        ({"type": "document", "source": {"type": "url", "url": "/etc/hosts"}}, "never fetches"),
        (file(PROTOCOLS[0], BINARY), "'a.x', in a user's message, is not text or a PDF"),
        (file(PROTOCOLS[0], TEXT.encode("cp1252")), "is not text in UTF-8"),
    ],
    ids=range(7),
)
def test_what_cannot_be_taken_is_refused_while_it_is_new(server, protocol, part, cause):
    for later in [], HELLO:
        reply = send(server, part, *later, protocol=protocol)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)
    assert send(server, part, ANSWER, *HELLO, protocol=protocol).status_code == 200
    assert UNSEEN_ATTACHMENT in server.prompts[0]


def test_a_begun_answer_does_not_make_an_attachment_old(server):
    assert send(server, file("messages", BINARY), ANSWER, protocol="messages").status_code == 400


def test_a_tool_may_return_files_and_any_json(server):
    parts = [file(PROTOCOLS[0], data) for data in (b"notes", BINARY)]
    server.post(messages=[{"role": "tool", "content": [*parts, {"type": "file", "size": 3}]}])
    assert f'notes\n</document>\n{UNSEEN}\n{{"type": "file", "size": 3}}' in server.prompts[0]
