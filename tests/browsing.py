"""What a user does on the chat page."""

import threading

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def press(parent, name):
    parent.get_by_role("button", name=name, exact=True).click()


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    press(page, "Continue")


def unlock(page):
    give_key(page, "sesame")
    expect(page.locator("#model")).to_contain_text("model")
    return page


def box(page):
    return page.get_by_label("Message", exact=True)


def requested(page, action):
    """The body of the request that `action` leads to."""
    with page.expect_request("**/chat/completions") as sent:
        action()
    return sent.value.post_data_json


def send(page, text="Hello"):
    box(page).fill(text)
    return requested(page, lambda: box(page).press("Enter"))


def said(body):
    return [message["content"] for message in body["messages"]]


def finished(page):
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator(".prose[aria-busy=true]")).to_have_count(0)
    return page.locator(".reply").last


def texts(parent, selector):
    return parent.locator(selector).all_text_contents()


def hold(server, tokens=0):
    """Halts the model once it has written so many tokens, until the event is set."""
    released, before = threading.Event(), server.metric("generation_tokens_total")
    server.script.before_pass = lambda: (
        server.metric("generation_tokens_total") < before + tokens or released.wait(60)
    )
    server.holds.append(released)
    return released
