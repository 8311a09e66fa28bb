"""The chat page, in headless Chromium."""

import re

from playwright.sync_api import expect, sync_playwright
from servers import ANSWER, serving
from support import require_tool


def test_a_user_gives_the_key_and_chats():
    chromium = require_tool("chromium")
    with serving("fake", fake=True, key="sesame") as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests, failures = [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: failures.append(error))
        expect.set_options(timeout=60_000)
        page.goto(server.url)
        status, lines = page.locator("#status"), page.locator("#log p")

        def say(text):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")

        expect(status).to_have_text("Enter the API key.")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Model")).to_have_text("fake")

        for count, question in enumerate(["<b>Hello</b>", "Again"], 1):
            say(question)
            expect(lines).to_have_count(2 * count)
            expect(page.locator("#send")).to_have_text("Send")
            assert lines.all_text_contents()[-2:] == [question, ANSWER]
            expect(status).to_have_text(re.compile(r"^[1-9]\d* tokens/s"))
        assert page.locator("#log p *").count() == 0 and page.title() == "Tilewright"
        sent = [message["content"] for message in requests[-1].post_data_json["messages"]]
        assert sent == ["<b>Hello</b>", ANSWER, "Again"]

        say("long " * 300)
        expect(status).to_contain_text("kv_memory holds 256")
        expect(page.get_by_label("Message")).to_have_value(re.compile("^long"))
        page.get_by_text("New chat").click()
        expect(lines).to_have_count(0)
        assert not failures and all(request.url.startswith(server.url) for request in requests)
