"""Conversations on the chat page: what is kept, and what reaches the model."""

import base64
import json

from playwright.sync_api import expect

from browsing import box, finished, hold, press, requested, said, send, texts, unlock

PASTE = """async (box) => {
  const canvas = new OffscreenCanvas(3, 2);
  canvas.getContext("2d");
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([await canvas.convertToBlob()], "a.png", { type: "image/png" }));
  clipboardData.items.add(new File(["text"], "notes.txt"));
  box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
}"""


def chat(page, *questions):
    for question in questions:
        body = send(page, question)
        finished(page)
    return body


def second_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    return unlock(other)


def test_chats_outlast_a_reload_and_can_be_renamed_exported_and_deleted(page):
    press(page, "Settings")
    page.get_by_label("System prompt").fill("Be brief")
    page.keyboard.press("Escape")
    chat(page, "First")
    box(page).fill("A draft")
    press(page, "New chat")
    expect(box(page)).to_have_value("")
    chat(page, "Second")
    page.reload()
    expect(page.locator("#chats a")).to_have_text(["Second", "First"])
    page.go_back()
    expect(page.locator(".question")).to_have_text("First")
    expect(box(page)).to_have_value("A draft")
    page.locator(".guessed").first.click()
    expect(page.locator("#round")).to_contain_text("guesses accepted")

    press(page, "Rename")
    page.get_by_label("Name", exact=True).fill("<b>Mine</b>")
    press(page, "Save")
    with page.expect_download() as download:
        press(page, "Export")
    exported = json.loads(download.value.path().read_text())
    assert (exported["version"], exported["title"]) == (1, "<b>Mine</b>")
    assert said(exported) == ["Be brief", "First", "ok"]
    assert said(chat(page, "More")) == ["Be brief", "First", "ok", "More"]
    press(page, "Delete")
    press(page, "Delete for good")
    expect(page.locator("#chats a")).to_have_text(["Second"])
    page.reload()
    expect(page.locator("#chats a")).to_have_text(["Second"])


def test_a_reply_goes_on_behind_a_new_chat(page, server):
    released = hold(server)
    send(page)
    press(page, "New chat")
    expect(page.locator("#welcome")).to_be_visible()
    released.set()
    page.get_by_role("link", name="Hello").click()
    expect(page.locator(".reply .prose").last).to_have_text("ok")


def test_two_tabs_share_a_chat_and_keep_both_sides_of_a_clash(page, server):
    chat(page, "One")
    other = second_tab(page)
    box(other).fill("Tw")
    expect(box(page)).to_have_value("Tw")
    chat(other, "Two")
    expect(page.locator(".question")).to_have_text(["One", "Two"])

    released = hold(server)
    send(page, "Mine")
    expect(other.locator(".question")).to_have_count(3)
    send(other, "Theirs")
    released.set()
    expect(page.locator("#notice")).to_contain_text("Both are kept")
    finished(page), finished(other)
    for tab, last in (page, "Mine"), (other, "Theirs"):
        tab.reload()
        expect(tab.locator("#chats a")).to_have_count(2)
        expect(tab.locator(".question").last).to_have_text(last)
        expect(tab.locator(".reply .prose").last).to_have_text("ok")


def test_a_full_store_says_so_and_saves_once_there_is_room(page, server):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    chat(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    with page.expect_download() as download:
        press(page, "Export it")
    assert said(json.loads(download.value.path().read_text())) == ["Hello", "ok"]
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    box(page).fill("x")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect(page.locator(".question")).to_have_text("Hello")


def test_double_clicks_act_once_and_a_stopped_question_is_still_asked(page, server):
    released = hold(server)
    box(page).fill("First")
    page.locator("#send").dblclick(delay=50)
    expect(page.locator("#send")).to_have_text("Stop")
    box(page).fill("Draft")
    page.locator("#send").dblclick(delay=50)
    expect(page.get_by_text("Stopped.")).to_be_visible()
    expect(box(page)).to_have_value("Draft")
    released.set()
    assert said(chat(page, "Draft")) == texts(page, ".question") == ["First", "Draft"]


def test_while_the_server_is_down_there_is_one_question_and_no_reply_is_lost(page):
    chat(page, "One")
    page.context.set_offline(True)
    press(page, "Retry")
    expect(page.locator("#notice")).to_contain_text("The earlier reply is kept")
    chat(page, "Two", "Two")
    requested(page, lambda: press(finished(page), "Retry"))
    expect(finished(page).locator(".error")).to_contain_text("quickset serve")
    assert texts(page, ".question") == ["One", "Two"]
    page.context.set_offline(False)
    assert said(requested(page, lambda: press(finished(page), "Retry"))) == ["One", "ok", "Two"]
    expect(finished(page).locator(".error")).to_have_count(0)


def test_an_edit_replaces_the_last_turn_and_branches_from_an_earlier_one(page):
    def edit(index, text):
        press(page.locator(".turn").nth(index), "Edit")
        page.get_by_label("Your question").fill(text)
        body = requested(page, lambda: press(page, "Ask again"))
        expect(page.locator(".question").last).to_have_text(text)
        finished(page)
        return said(body)

    chat(page, "One", "Two", "Three")
    assert edit(2, "Drei") == ["One", "ok", "Two", "ok", "Drei"]
    assert edit(1, "Zwei") == ["One", "ok", "Zwei"]
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "Zwei"])
    page.get_by_role("link", name="One", exact=True).click()
    expect(page.locator(".question")).to_have_text(["One", "Two", "Drei"])


def test_a_reload_during_a_branchs_first_reply_keeps_all_its_turns(page, server):
    chat(page, "One", "Two", "Three")
    hold(server)
    other = second_tab(page)
    requested(page, lambda: press(page.locator(".reply").nth(1), "Retry"))
    other.get_by_role("link", name="One (branch)").click()
    expect(other.locator(".question")).to_have_text(["One", "Two"])
    page.once("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "Two"])
    expect(page.locator(".reply").last).to_contain_text("Unfinished")


def test_a_chat_that_outgrows_the_context_has_a_way_on(page):
    a, b, c, d = (letter * 150 for letter in "abcd")
    chat(page, "x" * 1000)
    expect(page.locator(".error").first).to_contain_text("This message is too long")
    assert said(chat(page, a, b, c)) == [a, "ok", b, "ok", c]
    expect(page.locator("main .error")).to_contain_text("This chat has grown longer")
    body = requested(page, lambda: press(page, "Go on without the oldest messages"))
    expect(finished(page).locator(".prose").last).to_have_text("ok")
    assert said(body) == [b, "ok", c] and texts(page, ".turn:not(.unseen) .question") == [b, c]
    chat(page, d)
    expect(finished(page).locator(".prose").last).to_have_text("ok")


def test_the_chosen_model_gets_a_pasted_picture(page):
    cards = [
        {"id": "makers/model"},
        {"id": "makers/eyes", "input_modalities": ["text", "image"]},
        {"id": "makers/vectors", "kind": "embedding"},
    ]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    box(page).evaluate(PASTE)
    expect(page.locator("#notice")).to_contain_text("notes.txt is not a picture")
    page.reload()
    expect(page.locator("#model option")).to_have_text(["model", "eyes"])
    expect(page.get_by_text("cannot see pictures")).to_be_visible()
    page.get_by_label("Model").select_option("eyes")
    expect(page.get_by_text("cannot see pictures")).to_be_hidden()
    body = send(page, "What is it?")
    ((picture, text),) = said(body)
    assert (body["model"], text["text"]) == ("makers/eyes", "What is it?")
    data = picture["image_url"]["url"].removeprefix("data:image/png;base64,")
    assert base64.b64decode(data).startswith(b"\x89PNG")
    expect(page.locator(".question img")).to_have_js_property("naturalWidth", 3)


STORE = """async ({ fields, turns }) => {
  const store = await import("./page/store.js");
  await store.writeTurns("old", 0, turns, 0, fields);
}"""


def set_system(page, text):
    press(page, "Settings")
    page.get_by_label("System prompt").fill(text)
    page.keyboard.press("Escape")


def test_a_failed_edit_or_retry_keeps_the_answer_and_its_banner_goes_again(page, server):
    chat(page, "One")
    broken = 'data: {"choices": [{"delta": {"content": "Ha"}}]}\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=broken))
    requested(page, lambda: press(page, "Retry"))
    expect(page.locator("#notice")).to_contain_text("The earlier reply is kept")
    press(finished(page).locator(".."), "Edit")
    page.get_by_label("Your question").fill("Eins")
    requested(page, lambda: press(page, "Ask again"))
    expect(box(page)).to_have_value("Eins")
    assert (texts(page, ".question"), texts(finished(page), "> .prose")) == (["One"], ["ok"])
    page.unroute("**/chat/completions")
    chat(page, "Two")
    expect(page.locator("#notice")).to_be_hidden()
    page.reload()
    expect(page.locator(".reply > .prose")).to_have_text(["ok", "ok"])


def test_a_copy_keeps_its_settings_and_an_open_edit_outlasts_the_other_tab(page, server):
    set_system(page, "Be brief")
    chat(page, "One")
    other = second_tab(page)
    press(page, "Edit")
    page.get_by_label("Your question").fill("Half an edit")
    server.script.write(*"new", "<|im_end|>")
    requested(other, lambda: press(other, "Retry"))
    expect(page.locator(".reply > .prose")).to_have_text("new")
    expect(page.get_by_label("Your question")).to_have_value("Half an edit")
    press(page, "Cancel")

    released = hold(server)
    send(page, "Mine")
    expect(other.locator(".question")).to_have_count(2)
    send(other, "Theirs")
    released.set()
    expect(page.locator("#notice")).to_contain_text("Both are kept")
    finished(page)
    page.reload()
    expect(page.locator(".question").last).to_have_text("Mine")
    assert said(chat(page, "More"))[0] == "Be brief"


def test_a_deleted_chat_stays_deleted_whatever_another_tab_is_doing(page, server):
    chat(page, "One")
    other, released = second_tab(page), hold(server)
    send(other, "Two")
    press(page, "Delete")
    press(page, "Delete for good")
    expect(other.locator("#welcome")).to_be_visible()
    released.set()
    chat(other, "Another")
    for tab in page, other:
        tab.reload()
        expect(tab.locator("#chats a")).to_have_text(["Another"])


def test_a_system_prompt_that_fills_the_context_is_named(page):
    set_system(page, "s" * 500)
    chat(page, "Hi")
    expect(page.locator("main .error")).to_contain_text("The system prompt is too long")


def test_old_messages_return_for_a_model_with_more_room(page, server):
    a, b, c = (letter * 150 for letter in "abc")
    chat(page, a, b, c)
    requested(page, lambda: press(page, "Go on without the oldest messages"))
    expect(page.locator(".horizon")).to_have_count(1)
    finished(page)
    cards = [{"id": server.model.name, "max_input_tokens": 4000}]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    page.reload()
    expect(page.locator("#model")).to_contain_text("model")
    expect(page.locator(".turn:not(.unseen)")).to_have_count(3)
    assert said(send(page, "d"))[0] == a


def test_branches_have_titles_of_their_own(page):
    chat(page, "One", "Two")
    for _ in range(2):
        page.get_by_role("link", name="One", exact=True).click()
        expect(page.locator(".turn")).to_have_count(2)
        requested(page, lambda: press(page.locator(".reply").first, "Retry"))
        expect(page.locator(".turn")).to_have_count(1)
        finished(page)
    expect(page.locator("#chats a")).to_have_text(["One (branch 2)", "One (branch)", "One"])


def test_a_long_chat_of_the_released_page_opens_whole_and_parses_only_what_is_near(page, server):
    def turn(number):
        tokens = [{"id": 1, "token": "**", "text": f"**Answer {number}**"}]
        rounds = [{"tokens": tokens, "rows": [], "path": [], "decode_ms": 0}]
        reply = {"model": "m", "thinking": "", "answer": tokens[0]["text"], "rounds": rounds}
        return {
            "text": f"Q{number}",
            "images": [],
            "skips": 0,
            "reply": reply | {"end": "stop", "error": None},
        }

    fields = {
        "title": "Old",
        "updated": 1,
        "settings": {"system": "Be brief"},
        "draft": "",
        "images": [],
    }
    page.evaluate(STORE, {"fields": fields, "turns": [*map(turn, range(300))]})
    parses = []
    page.on("request", lambda sent: sent.url.endswith("/markdown") and parses.append(sent))
    page.goto(f"{server.url}/#old")
    page.reload()
    expect(page.locator(".reply strong").last).to_have_text("Answer 299")
    expect(page.locator(".reply").last).to_be_in_viewport()
    assert len(texts(page, ".reply > .prose p")) == 300 and len(parses) < 30
    page.get_by_text("Q0", exact=True).scroll_into_view_if_needed()
    expect(page.locator(".reply").first.locator("strong")).to_have_text("Answer 0")


def test_a_picture_is_waited_for_and_a_model_that_cannot_see_it_is_warned_of(page):
    cards = [{"id": "makers/model", "input_modalities": ["text", "image"]}, {"id": "makers/blind"}]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    answer = 'data: {"choices": [{"delta": {"content": "A cat"}}]}\n\ndata: [DONE]\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=answer))
    page.reload()
    page.evaluate("""() => {
      const read = createImageBitmap;
      const pause = () => new Promise((done) => setTimeout(done, 500));
      createImageBitmap = (file) => pause().then(() => read(file));
    }""")
    box(page).evaluate(PASTE)
    ((picture, _),) = said(send(page, "What is it?"))
    assert picture["type"] == "image_url"
    expect(page.locator("#blind")).to_be_hidden()
    page.get_by_label("Model").select_option("blind")
    expect(page.locator("#blind")).to_contain_text("cannot see the pictures in this chat")
