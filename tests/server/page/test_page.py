"""The chat page, in headless Chromium, against a real server whose model follows a script."""

import threading

import pytest
from playwright.sync_api import expect, sync_playwright

import families
from programs import find
from quickset_engine import Options
from quickset_server.config import Config
from servers import server_thread, wait_until

QUIET = "--disable-gpu", "--disable-quic"  # Playwright itself turns background networking off
EOS = families.EOS

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = find("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def server(browser, home, tmp_path_factory):
    model = families.write_family(tmp_path_factory.mktemp("model"), "hermes")
    options = Options(home=home, rows=4, context=400)
    with server_thread(Config(model=model, engine=options, api_key="sesame")) as client:
        yield client


@pytest.fixture
def locked(browser, server):
    """A page that may raise no error, break no rule of its policy and load nothing foreign."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request))
    policy = page.goto(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    yield page
    page.close()
    server.script.before_pass = lambda: None
    assert not faults


@pytest.fixture
def page(locked):
    give_key(locked, "sesame")
    expect(locked.locator("#model")).to_contain_text("model")
    return locked


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Continue").click()


def send(page, text="Hello"):
    """The body of the request."""
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def finished(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".reply").last


def texts(parent, selector):
    return parent.locator(selector).all_text_contents()


def test_it_asks_until_the_key_is_right_and_then_remembers(locked):
    give_key(locked, "wrong")
    expect(locked.get_by_text("That key is wrong.")).to_be_visible()
    give_key(locked, "sesame")
    expect(locked.locator("#model")).to_contain_text("model")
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
    assert texts(page, ".question") == [markup]
    assert texts(reply, "> .prose > :not(figure)") == ["Title", f"{markup} x y", "End"]
    assert texts(reply, ".prose :is(img, h3, code, b, pre)") == ["Title", "x", "y", code]
    expect(reply.locator("footer")).to_be_in_viewport()
    assert page.locator("main").evaluate("main => main.scrollWidth") == 360
    expect(reply.locator("details p")).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(reply.locator("details p")).to_have_text("Hmm.", use_inner_text=True)
    assert "".join(texts(reply, "details [data-round]")) == "Hmm."


def test_stop_ends_the_request_and_keeps_what_has_come(page, server):
    server.script.write(*"abcdefghijkl", EOS)
    stopped, before = threading.Event(), server.metric("generation_tokens_total")
    server.script.before_pass = lambda: (
        server.metric("generation_tokens_total") < before + 5 or stopped.wait(60)
    )
    send(page)
    expect(page.locator(".speed")).to_contain_text("4.00 tokens/round")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    wait_until(lambda: all(job.abandoned for job in server.worker._jobs.values()))
    stopped.set()
    wait_until(lambda: server.metric("request_success_total", finished_reason="abort") == 1)
    assert [turn["content"] for turn in send(page, "Go")["messages"]] == ["Hello", "abcde", "Go"]


def test_settings_reach_the_request_and_a_refusal_spoils_nothing(page, server):
    server.script.write(*"abcdefghi", EOS)
    send(page, "x" * 1000)
    expect(finished(page).locator(".error")).to_contain_text("400 tokens")
    expect(page.get_by_label("Message")).to_have_value("x" * 1000)

    page.get_by_role("button", name="Settings").click()
    for label, value in ("System prompt", "Be brief"), ("Temperature", "0"), ("Max tokens", "5"):
        page.get_by_label(label).fill(value)
    page.get_by_label("Show the guesses").uncheck()
    page.keyboard.press("Escape")
    body = send(page)
    assert [turn["content"] for turn in body["messages"]] == ["Be brief", "Hello"]
    assert (body["temperature"], body["trace"], "top_p" in body) == (0, False, False)
    reply = finished(page)
    assert texts(reply, "p") == ["abcde", "Cut off at the token limit."]
    assert (texts(reply, ".guessed"), texts(reply, ".speed span")[2]) == ([], "5 tokens")

    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    assert len(send(page)["messages"]) == 2
