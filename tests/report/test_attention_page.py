"""The attention page in a real browser, with mouse, touch and keyboard. Its values are invented."""

import numpy as np
import pytest
from helpers import MICRO

import tokenization
from bertlib.report import attention_page
from bertlib.report.attention_page import Text, View

HOSTILE = "<!--<script></script><img/src=x/onerror=alert(1)>&amp;\"'\u2028$data${script}"
FIRST = ["[CLS]", "the", "old", "door", "Donaudampfschifffahrtsgesellschaft", "[SEP]"]
SECOND = ["דלת", "ישנה", *(f"מילה{number}" for number in range(31)), "[SEP]"]
TOKENS = FIRST + SECOND


def text(name, tokens, direction="ltr"):
    return Text(name, [[token] for token in tokens], direction)


def random_attention(*shape):
    values = np.random.RandomState(0).dirichlet(np.full(shape[-1], 0.2), shape[:-1])
    return np.rint(values * 65535) / 65535


PAIR = [text("First text", FIRST), text("Second text", SECOND, "rtl")]
ATTENTION = random_attention(3, 12, len(TOKENS), len(TOKENS))


def show(page, folder, views, width=1280, name="model", given=("text",)):
    path = folder / "page.html"
    attention_page.write(path, name, given, views)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": width, "height": 760})
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def assert_answers(page, chosen, values, tokens=TOKENS):
    """The page names this token, and then the three highest of these values with their tokens."""
    highest = [(tokens[at], f"{values[at]:.4f}") for at in np.argsort(-values)[:3] if values[at]]
    shown = page.locator("#ranking bdi, #ranking .value").all_text_contents()
    assert shown == [chosen, *(part for entry in highest for part in entry)]


def can_be_seen(page, selector):
    """Whether each such element lies whole in the window, uncovered, with all of its content."""
    return page.locator(selector).evaluate_all(
        """elements => elements.length > 0 && elements.every(element => {
          const { left, right, top, bottom } = element.getBoundingClientRect();
          const corners = [[left + 3, top + 3], [right - 3, bottom - 3]];
          const isOnTop = corners.every(at => element.contains(document.elementFromPoint(...at)));
          return isOnTop && (element.id === "matrix" || element.scrollWidth <= right - left + 1);
        })"""
    )


def cell(page, row, column):
    size = page.locator("#large").bounding_box()["width"] / len(TOKENS)
    return {"x": (column + 0.5) * size, "y": (row + 0.5) * size}


def test_a_clicked_word_stays_chosen(page, tmp_path):
    show(page, tmp_path, [View("View", "", PAIR, PAIR, ATTENTION)])
    page.get_by_role("radio", name="door").click()
    assert_answers(page, "door", ATTENTION[0, 0, 3])
    share = f"First text gets {ATTENTION[0, 0, 3, : len(FIRST)].sum():.0%} of the attention"
    assert page.locator("#texts h3").first.inner_text() == share
    divider = page.locator("#dividers .queries").bounding_box()
    assert divider["y"] == pytest.approx(page.locator("#queries .second").first.bounding_box()["y"])

    page.hover("#large", position=cell(page, 1, 2))
    assert page.inner_text("#readout").startswith(f"{ATTENTION[0, 0, 1, 2]:.4f}")
    page.get_by_title("Layer 2, head 7").click()
    assert_answers(page, "door", ATTENTION[2, 7, 3])

    page.click("#large", position=cell(page, 2, 1))
    page.get_by_title("Layer 1, head 0").click()
    assert_answers(page, "old", ATTENTION[1, 0, 2])
    assert page.inner_text("#readout").startswith(f"{ATTENTION[1, 0, 2, 1]:.4f}")
    page.click("#queries [title=the]")
    assert_answers(page, "the", ATTENTION[1, 0, 1])
    page.click("#keys [title=door]")
    assert_answers(page, "door", ATTENTION[1, 0, :, 3])
    assert "is looked at most by" in page.inner_text("#question")


def test_the_keyboard_reaches_tokens_cells_and_heads(page, tmp_path):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    show(page, tmp_path, [View("View", "", PAIR, PAIR, ATTENTION)], width=390)
    press("Tab", "ArrowDown", "Tab", "Tab", "Tab")  # past the two lists and the button
    press("Shift+ArrowRight", "ArrowLeft")  # which leads on in a text from right to left
    assert_answers(page, TOKENS[12], ATTENTION[1, 0, 12])
    page.focus("#matrix")
    press("Shift+ArrowDown", *["Shift+ArrowLeft"] * 4, "ArrowRight")
    assert page.inner_text("#readout").startswith(f"{ATTENTION[1, 0, 22, 1]:.4f}")
    assert can_be_seen(page, "#matrix .marked")
    press("Tab", "Tab", "ArrowDown", "ArrowDown", "ArrowRight")
    assert_answers(page, TOKENS[22], ATTENTION[2, 1, 22])
    assert can_be_seen(page, "#highest .value, #overview :focus")
    press("Enter")
    assert can_be_seen(page, "#chosen, #matrix")


def test_on_a_phone_the_answer_and_a_chosen_head_are_in_view(page, tmp_path):
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})

    def tap(target):
        target.scroll_into_view_if_needed()
        box = target.bounding_box()
        point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    attention = ATTENTION.copy()
    attention[2, 11, 2] = np.roll(attention[2, 11, 2], 4 - attention[2, 11, 2].argmax())
    show(page, tmp_path, [View("View", "", PAIR, PAIR, attention)], width=390)
    tap(page.get_by_role("radio", name="old"))
    page.get_by_role("radio", name="old", checked=True).wait_for()
    tap(page.get_by_title("Layer 2, head 11"))
    page.get_by_role("heading", name="Layer 2, head 11").wait_for()
    assert_answers(page, "old", attention[2, 11, 2])  # with the longest token
    assert can_be_seen(page, "#question, #highest .name, #highest .value, #chosen, #matrix")


def test_paper_has_the_whole_matrix(page, tmp_path):
    show(page, tmp_path, [View("View", "", PAIR, PAIR, ATTENTION)], width=718)  # A4
    page.emulate_media(media="print")
    matrix = page.locator("#matrix").bounding_box()
    cells = page.locator("#large").bounding_box()
    assert cells["x"] + cells["width"] <= 718
    assert cells["y"] + cells["height"] <= matrix["y"] + matrix["height"] + 1


def test_a_translations_views_share_their_choice_and_text_stays_text(page, tmp_path):
    source, target = [HOSTILE, "old", "door", "[SEP]"], ["[CLS]", "alte", "Tür"]
    sources, targets = [text("Source", source)], [text("Target", target)]
    cross, encoder = random_attention(2, 3, 3, 4), random_attention(3, 3, 4, 4)
    views = [View("Cross", "", targets, sources, cross), View("Own", "", sources, sources, encoder)]
    show(page, tmp_path, views, 390, name=f"</title>{HOSTILE}", given=[HOSTILE, ""])
    assert page.title() == f"Attention of </title>{HOSTILE}"
    assert page.locator("#given p").all_text_contents() == [HOSTILE]
    page.get_by_role("radio", name="Tür").click()
    assert_answers(page, "Tür", cross[0, 0, 2], source)
    page.locator("#texts button").first.click()
    assert_answers(page, HOSTILE, cross[0, 0, :, 0], target)
    page.get_by_role("button", name="Own").click()
    assert_answers(page, HOSTILE, encoder[0, 0, 0], source)
    assert page.locator("img").count() == 0


def test_a_text_runs_as_most_of_its_letters_do(tmp_path):
    (tmp_path / "vocab.txt").write_text((MICRO / "vocab.txt").read_text("utf-8") + "דלת\n", "utf-8")
    tokenizer = tokenization.FullTokenizer(tmp_path / "vocab.txt")
    for words, direction in (["a", "דלת"], "rtl"), (["דלת", "door"], "ltr"):
        ids = tokenizer.convert_tokens_to_ids(["[CLS]", *words, "[SEP]"])
        assert Text.of("Text", ids, tokenizer).direction == direction
