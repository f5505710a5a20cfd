"""A reply on the chat page: its text, its marks and its trees."""

import itertools
import json
import re

import pytest
from playwright.sync_api import expect

from browsing import box, finished, give_key, hold, press, requested, said, send, texts, unlock
from families import EOS
from servers import wait_until


def test_it_asks_until_the_key_is_right_and_then_remembers(locked):
    give_key(locked, "wrong")
    expect(locked.get_by_text("That key is wrong.")).to_be_visible()
    locked.keyboard.press("Escape")
    press(locked, "Enter the API key")
    press(locked, "Cancel")
    send(locked)
    expect(unlock(locked).locator("#status")).to_be_hidden()
    expect(finished(locked)).to_contain_text("ok")
    locked.reload()
    expect(locked.locator("#model")).to_contain_text("model")


def test_it_marks_the_guesses_and_draws_a_round(page, server):
    server.script.write(*"abcdefghi", EOS)
    send(page)
    reply = finished(page)
    assert texts(reply, ".own") == list("aei")
    assert texts(reply, ".guessed") == list("bcdfgh")
    assert texts(reply, ".speed span")[1:] == ["3.00 tokens/round", "10 tokens"]
    assert reply.locator(".bars i").count() == 3

    panel = page.locator("#round")
    reply.get_by_text("g", exact=True).click()
    assert texts(reply, "span.chosen") == list("fghi")
    expect(panel).to_contain_text("3 of 3 guesses accepted")
    assert texts(panel, "g.anchor text:not(.score), g.own text:not(.score)") == list("ei")
    assert texts(panel, "g.accepted text:not(.score)") == list("fgh")
    page.keyboard.press("ArrowRight")  # the end of the reply was guessed too
    assert texts(panel, "g:is(.accepted, .own) text:not(.score)") == [EOS]
    assert not panel.locator("g.own").count()
    for _ in range(2):
        page.keyboard.press("ArrowLeft")
    expect(panel).to_contain_text("Round 1")
    panel.get_by_label("Previous round").click()
    expect(panel).to_contain_text("First token")
    page.keyboard.press("Escape")
    expect(panel).to_be_hidden()


def test_a_rejected_guess_is_drawn_below_the_models_own_token(page, server, monkeypatch):
    def guess_wrong(asks):
        for _, (root,) in asks:
            root.offer("oracle", lambda: [(wrong, 0.5, None)])

    server.script.write(*"abz", EOS)
    wrong = server.script.tokens.pop(2)
    monkeypatch.setattr(server.script, "step", guess_wrong)
    send(page)
    finished(page).locator(".bars i").first.click()
    own, rejected = (page.locator(f"#round g.{kind}") for kind in ("own", "rejected"))
    assert (texts(own, "text")[0], texts(rejected, "text")[0]) == ("b", "z")
    assert own.bounding_box()["y"] < rejected.bounding_box()["y"]


def test_thinking_is_folded_and_markup_stays_text(page, server):
    markup, code = "<img src=x><b>é😀</b>", f"if a < b:\n\n    # {'**c** ' * 20}\n"
    answer = f"# Title\n{markup} `x` **y**\n```py\n{code}```\nEnd"
    server.script.write("<think>", "\nHmm.\n", "</think>", "\n\n", answer, EOS)
    page.set_viewport_size({"width": 360, "height": 420})
    send(page, markup)
    reply = finished(page)
    assert texts(page, ".question") == [markup] and not page.locator("main img").count()
    assert texts(reply, "> .prose > :not(figure)") == ["Title", f"{markup} x y", "End"]
    assert texts(reply, ".prose :is(img, h1, code, b, strong, pre)") == ["Title", "x", "y", code]
    expect(reply.locator("footer")).to_be_in_viewport()
    assert page.locator("main").evaluate("main => main.scrollWidth") == 360
    expect(reply.locator("details p")).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(reply.locator("details p")).to_have_text("Hmm.", use_inner_text=True)
    assert "".join(texts(reply, "details [data-round]")) == "Hmm."


def test_stop_ends_the_request_and_keeps_what_has_come(page, server):
    server.script.write(*"abcdefghijkl", EOS)
    stopped = hold(server, 5)
    send(page)
    expect(page.locator(".speed")).to_contain_text("4.00 tokens/round")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    wait_until(lambda: all(job.abandoned for job in server.worker.unfinished.jobs.values()))
    stopped.set()
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)
    expect(box(page)).to_be_focused()
    assert said(send(page, "Go")) == ["Hello", "abcde", "Go"]


def test_settings_fit_a_phone_on_its_side_and_reach_the_request(page, server):
    server.script.write(*"abcdefghi", EOS)
    page.set_viewport_size({"width": 667, "height": 320})
    press(page, "Settings")
    for field in page.locator("#settings label").all():
        expect(field).to_be_in_viewport(ratio=1)
    page.get_by_label("Temperature").press_sequentially("0.05")
    for label, value in ("System prompt", "Be brief"), ("Max tokens", "5"):
        page.get_by_label(label).fill(value)
    page.get_by_label("Show the guesses").uncheck()
    page.keyboard.press("Escape")
    body = send(page)
    assert said(body) == ["Be brief", "Hello"]
    assert (body["temperature"], body["trace"], "top_p" in body) == (0.05, False, False)
    reply = finished(page)
    assert texts(reply, ".prose p") == ["abcde"]
    expect(reply).to_contain_text("Cut off by Max tokens")
    assert (texts(reply, ".guessed"), texts(reply, ".speed span")[2]) == ([], "5 tokens")

    press(page, "New chat")
    expect(page.locator("#welcome")).to_be_visible()
    assert said(send(page)) == ["Be brief", "Hello"]


def test_a_long_prompt_shows_its_progress(page, server):
    passes = itertools.count()
    released = hold(server)
    server.script.before_pass = lambda: next(passes) == 0 or released.wait(60)
    send(page, "p" * 330)
    expect(page.locator(".progress")).to_contain_text(re.compile(r"prompt: \d+ of 3\d\d tokens"))
    released.set()
    expect(finished(page).locator(".progress")).to_be_hidden()


def test_the_parser_needs_the_key_and_refuses_what_it_cannot_nest(server):
    def parse(text, key="sesame"):
        return server.http.post("/page/markdown", json={"text": text}, headers={"x-api-key": key})

    assert parse("a", key="wrong").status_code == 401
    assert "deep" in parse("- " * 30 + "deep").text
    assert parse("*" * 2000 + "a" + "*" * 2000).status_code == 400


def test_markdown_keeps_its_marks_and_can_be_copied_raw(page, server):
    answer = (
        "|a|b|\n|-|-:|\n|😀|c|\n\n1. d\n   - e\n     ~~~sh\n     if\n       f\n     ~~~\n\n"
        "> [g](https://example.com) ![h](https://example.com/h.png)\n\ni\n\nj"
    )
    server.script.write(answer, EOS)
    send(page, "- **x**")
    reply = finished(page)
    assert texts(page, ".question") == ["- **x**"]
    assert texts(reply, "td") == ["😀", "c"] and texts(reply, "blockquote a") == ["g", "h"]
    assert not page.locator("main img").count()
    assert texts(reply, "ol ul pre") == ["if\n  f\n"]
    for letter in "bdij":  # each byte is a token, and a round gives four
        place = answer.encode().rindex(letter.encode())
        token = reply.locator(".own, .guessed").get_by_text(letter, exact=True).last
        assert token.get_attribute("data-round") == str((place + 3) // 4)
    press(reply.locator("figure"), "Copy")
    expect(reply.locator("figure button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "if\n  f\n"
    press(reply.locator("footer"), "Copy")
    expect(reply.locator(".raw")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == answer


def test_a_code_block_can_be_scrolled_and_copied_while_it_grows(page, server):
    server.script.write(f"```\n{'x' * 60}\nyyyyyyyyyyyyz\n```", EOS)
    page.set_viewport_size({"width": 360, "height": 500})
    released = hold(server, 66)
    send(page)
    code, copy = page.locator("pre"), page.locator("figure button")
    expect(code).to_contain_text("y")
    code.evaluate("code => code.scrollLeft = 90")
    copy.hover()
    page.mouse.down()
    released.set()
    expect(code).to_contain_text("z")
    page.mouse.up()
    expect(copy).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith("x" * 60)
    assert code.evaluate("code => code.scrollLeft") == 90
    expect(copy).to_have_text("Copy")


def test_a_token_near_the_top_stays_beside_its_tree(page, server):
    server.script.write("\n\n".join("abcdefghijklmnop"), EOS)
    page.set_viewport_size({"width": 400, "height": 600})
    send(page)
    reply = finished(page)
    for letter in "fp":
        token = reply.get_by_text(letter, exact=True)
        token.click()
        expect(page.locator("#round svg")).to_be_visible()
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        expect(token).to_be_in_viewport(ratio=0.9)
        page.keyboard.press("Escape")


@pytest.mark.parametrize("width", [320, 1280])
def test_a_long_round_is_folded_around_its_failure(page, width):
    """The tiny server verifies four rows, so these rounds of 63 guesses are written out."""
    rows = [
        {"id": n, "token": f" longword{n}", "parent": n - 1, "score": 0.9, "sources": ["lookup"]}
        for n in range(64)
    ]
    counts = 0, 2, 40, 63
    own = {"id": 99, "token": " instead"}
    rounds = [([], [own])] + [(rows, [*rows[1 : count + 1], own]) for count in counts]
    stream = ""
    for tree, tokens in rounds:
        tokens = [token | {"text": token["token"]} for token in tokens]
        trace = {"rows": tree, "tokens": tokens, "path": [*range(len(tokens))], "decode_ms": 1}
        choice = {"trace": trace, "delta": {"content": "".join(t["text"] for t in tokens)}}
        stream += f"data: {json.dumps({'choices': [choice]})}\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"{stream}data: [DONE]\n"))
    page.set_viewport_size({"width": width, "height": 640})
    send(page)
    finished(page).locator(".bars i").first.click()
    panel = page.locator("#round")
    for count in counts:
        expect(panel).to_contain_text(f"{count} of 63 guesses accepted")
        for kind, total in ("accepted", count), ("rejected", 63 - count):
            labels = texts(panel, f"g.{kind} text:not(.score)")
            assert sum(int(label) if label[0] == "+" else 1 for label in labels) == total
        for node in panel.locator("g.own, g.rejected").all():
            expect(node).to_be_in_viewport(ratio=0.99)
        assert panel.locator("g.own").bounding_box()["height"] > 28  # it is not just scaled down
        page.keyboard.press("ArrowRight")
    press(panel, "Unfold")
    assert panel.locator("g.accepted").count() == 63
    expect(panel.locator("g.own")).to_be_in_viewport()


def test_a_question_is_shown_as_typed_and_a_reply_loses_nothing(page, server):
    typed = "def f():\n    return __name__, 2**10 and 3**4  # \\(x_1\\) $P(A|B)$"
    server.script.write(r"2**10 and 3**4, \(x_1\), $P(A|B)$, &lt; [a]" "\n\n[a]: http://a.bc", EOS)
    send(page, typed)
    reply = finished(page)
    assert page.locator(".question").inner_text() == typed
    assert texts(reply, "math") == ["x1", "P(A|B)"]
    assert texts(reply, ".source") == [r"\(x_1\)", "$P(A|B)$"]
    base, index = (part.bounding_box() for part in reply.locator("msub > *").all())
    assert index["y"] + index["height"] > base["y"] + base["height"]  # it is typeset
    for text in "2**10 and 3**4", "&lt;", "[a]: http://a.bc":
        expect(reply).to_contain_text(text)


@pytest.mark.parametrize("size", [(320, 640), (1280, 720)])
def test_a_wide_round_is_folded_until_all_of_it_shows(page, size):
    parents = [-1, *(max(0, (n - 1) // 4) for n in range(1, 64))]
    rows = [
        {"id": n, "token": f" w{n}", "parent": p, "score": 0.1, "sources": ["model"]}
        for n, p in enumerate(parents)
    ]
    tokens = [row | {"text": row["token"]} for row in (rows[1], rows[5], {"id": 99, "token": "!"})]
    traces = [
        {"rows": [], "tokens": tokens[:1], "path": []},
        {"rows": rows, "tokens": tokens, "path": [0, 1, 5]},
    ]
    chunks = [
        {"choices": [{"trace": t | {"decode_ms": 1}, "delta": {"content": "w"}}]} for t in traces
    ]
    stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=stream))
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    send(page)
    finished(page).locator(".bars i").first.click()
    for node in page.locator("#round g").all():
        expect(node).to_be_in_viewport(ratio=0.99)
    labels = texts(page, "#round g.rejected text:not(.score)")
    beside = re.findall(r"and (\d+) rejected", " ".join(texts(page, "#round title")))
    assert (
        sum(int(label) if label[0] == "+" else 1 for label in labels) + sum(map(int, beside)) == 61
    )


def test_the_keyboard_never_loses_its_place(page, server):
    def key(name, on, then):
        on.focus()
        page.keyboard.press(name)
        expect(then).to_be_focused()

    def named(name):
        return page.get_by_role("button", name=name, exact=True)

    server.script.write(*"abcdefghi", EOS)
    send(page)
    chart, panel = finished(page).locator(".chart"), page.locator("#round")
    key("Enter", chart, panel)
    key("Enter", named("Close"), chart)
    key("Enter", named("Edit"), page.get_by_label("Your question"))
    key("Escape", page.get_by_label("Your question"), named("Edit"))
    key("Enter", named("Rename"), page.get_by_label("Name", exact=True))
    page.keyboard.type("Mine")
    key("Enter", page.get_by_label("Name", exact=True), named("Rename"))
    key("Enter", named("Retry"), box(page))
    finished(page)
    named("Delete").press("Enter")
    key("Enter", named("Delete for good"), named("New chat"))


def test_on_a_phone_enter_begins_a_new_line(browser, server):
    with browser.new_context(has_touch=True, is_mobile=True) as phone:
        (page := phone.new_page()).goto(server.url)
        assert page.evaluate('matchMedia("(pointer: coarse)").matches')
        box(unlock(page)).tap()
        page.keyboard.type("a\nb")
        expect(box(page)).to_have_value("a\nb")
        assert said(requested(page, page.get_by_role("button", name="Send").tap)) == ["a\nb"]


def test_enter_sends_where_there_is_no_pointer_at_all(page):
    page.evaluate("() => { window.matchMedia = () => ({ matches: false }); }")
    box(page).fill("a")
    assert said(requested(page, lambda: box(page).press("Enter"))) == ["a"]
