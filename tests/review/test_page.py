import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.review import DatasetReview
from poseadapter.web.review.app import create_review_app
from poseadapter.web.server import serve_in_background

pytestmark = pytest.mark.slow


@pytest.fixture
def start_review_process(page):
    """Start `poseadapter dataset review` and open its page."""
    processes = []

    def start_process(root):
        command = [sys.executable, "-m", "poseadapter", "dataset", "review", str(root), "--port", "0"]
        # A shell starts background jobs with SIGINT ignored, which the child would inherit.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        signal.signal(signal.SIGINT, previous_handler)
        page.goto(processes[-1].stdout.readline())
        page.wait_for_selector("#objects li")
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def serve_dataset(page):
    """Serve a dataset on a thread. The first call opens the page; later calls restart the server on the same port."""
    with ExitStack() as exit_stack:

        def restart_server(root):
            exit_stack.close()
            review, port = DatasetReview(root), urlsplit(page.url).port
            url = exit_stack.enter_context(serve_in_background(create_review_app(review), port or 0))
            if not port:
                page.goto(url)
                press_keys(page)
            return review

        yield restart_server


def read_captions(root):
    review = DatasetReview(root)
    return {item.category: item.caption for index in range(len(review)) for item in review.get_objects(index)}


def click_image(page, x, y):
    bounds = page.locator("#image").bounding_box()
    page.mouse.click(bounds["x"] + x * bounds["width"], bounds["y"] + y * bounds["height"])


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    page.wait_for_selector("body[aria-busy=false]")


def test_keyboard_review_persists_across_server_kill(page, start_review_process, make_review_dataset, html_caption):
    root, errors = make_review_dataset(), []
    page.on("pageerror", lambda error: errors.append(error))
    first_server = start_review_process(root)
    assert page.locator("#objects .caption").first.text_content() == html_caption
    assert page.locator("img, b").count() == 0

    press_keys(page, "3", "ArrowLeft", "ArrowUp", ",")
    front_axis = page.locator("line[data-axis='0']")
    assert float(front_axis.get_attribute("x2")) < 0
    press_keys(page, "b", "ArrowRight", "Shift+ArrowDown", "Escape", "c")
    page.keyboard.type("a <i>rare</i> truck")
    press_keys(page, "Enter", "a", "a", "u", "r")
    assert page.inner_text("#position") == "Image 2 of 2"

    first_server.kill()
    first_server.wait()
    press_keys(page, "a")
    assert "Not saved" in page.inner_text("#error")

    second_server = start_review_process(root)
    assert page.inner_text("#position") == "Image 2 of 2"
    press_keys(page, "c", "Backspace", "Enter")
    assert "blank" in page.inner_text("#error")
    press_keys(page, "Escape", "a", "n")
    page.keyboard.type("cat")
    press_keys(page, "Enter", "5")
    bounds = page.locator("#image").bounding_box()
    for fraction, mouse_action in [(0.1, page.mouse.down), (0.25, page.mouse.up)]:
        page.mouse.move(bounds["x"] + fraction * bounds["width"], bounds["y"] + 2 * fraction * bounds["height"])
        mouse_action()
    press_keys(page, "a")
    assert "Every object is decided" in page.inner_text("#status")
    second_server.send_signal(signal.SIGTERM)
    assert second_server.communicate()[0] == "3 accepted, 1 rejected, 0 undecided\n"

    (truck,), (_, cat) = (row.objects for row in read_dataset(root).rows)
    assert (truck.caption, truck.angles) == ("a <i>rare</i> truck", (95, 5, 5))
    assert truck.box == pytest.approx((0.11, 0.2, 0.51, 0.81))
    assert (cat.category, cat.azimuth) == ("cat", 180)
    assert cat.box == pytest.approx((0.1, 0.2, 0.25, 0.5), abs=0.01)
    assert (page.title(), errors) == ("PoseAdapter review", [])


def test_stale_tab_targets_same_object_after_dataset_changes(
    page, serve_dataset, make_review_dataset, cli, html_caption
):
    root = make_review_dataset()
    serve_dataset(root)
    press_keys(page, "r")
    cli("dataset", "review", root, "--apply")  # moves the rejected truck after the dog
    serve_dataset(root)
    press_keys(page, "c", *"pug", "Enter")
    assert read_captions(root) == {"truck": html_caption, "dog": "pug", "chair": "a chair"}

    write_rows(root, read_dataset(root).rows[::-1])
    serve_dataset(root)
    press_keys(page, "c", *"cur", "Enter")
    assert read_captions(root) == {"truck": html_caption, "dog": "cur", "chair": "a chair"}

    write_rows(root, read_dataset(root).rows[:1])
    serve_dataset(root)
    press_keys(page, "c", *"mutt", "Enter")
    assert "not in this dataset" in page.inner_text("#error") and page.input_value("#text") == "mutt"
    assert read_captions(root) == {"chair": "a chair"}


def test_caption_editor_stays_bound_to_its_object(page, serve_dataset, make_review_dataset, slow_network):
    root = make_review_dataset()
    review = serve_dataset(root)
    press_keys(page, "c")
    page.locator("#objects li").nth(1).click()
    click_image(page, 0.75, 0.7)
    press_keys(page, *"rare", "Enter")
    assert read_captions(root)["truck"] == "rare" and review.count_verdicts() == {"accept": 1, None: 2}

    slow_network(page)
    press_keys(page, "a", "c")
    assert page.input_value("#text") == "a dog"
    press_keys(page, "Escape", "a", "c", *"stool", "Enter")
    assert read_captions(root) == {"truck": "rare", "dog": "a dog", "chair": "stool"}


def test_undo_reverts_only_decisions_from_same_tab(page, serve_dataset, make_review_dataset):
    review = serve_dataset(make_review_dataset())
    other_page = page.context.new_page()
    press_keys(page, "r")
    other_page.goto(page.url)
    press_keys(other_page)
    press_keys(other_page, "a")
    press_keys(page, "u")
    assert [item.meta.get("review", {}).get("verdict") for item in review.get_objects(0)] == [None, "accept"]
    press_keys(page, "u")
    assert "nothing to undo" in page.inner_text("#error") and review.count_verdicts()["accept"] == 1


def test_objects_in_missing_image_are_reported_as_undecided(page, serve_dataset, make_review_dataset):
    root = make_review_dataset()
    (root / "set-0.png").unlink()
    serve_dataset(root)
    press_keys(page, "a")
    assert "Undecided objects in missing images: 2" in page.inner_text("#status")
    press_keys(page, "PageUp")
    assert "set-0.png is missing" in page.inner_text("#error")
    press_keys(page, "r")
    assert page.inner_text("#error").startswith("Not saved.") and "is missing" in page.inner_text("#error")


def test_click_selects_box_and_zoom_enlarges_it(page, serve_dataset, make_review_dataset):
    root = make_review_dataset()
    first, second = read_dataset(root).rows
    small = first.objects[1].replace(box=[0.2, 0.4, 0.22, 0.44])
    write_rows(root, [first.replace(objects=[first.objects[0], small]), second])
    review = serve_dataset(root)
    click_image(page, 0.21, 0.42)
    press_keys(page)
    assert page.inner_text("#objects .selected .caption") == "a dog" and review.decision_count == 0
    unzoomed_height = page.locator("#marks .selected").bounding_box()["height"]
    press_keys(page, "z")
    assert page.locator("#marks .selected").bounding_box()["height"] > 5 * unzoomed_height


def test_slipped_click_selects_and_saves_nothing(page, serve_dataset, make_review_dataset):
    review = serve_dataset(make_review_dataset())
    bounds = page.locator("#image").bounding_box()
    x, y = bounds["x"] + 0.75 * bounds["width"], bounds["y"] + 0.7 * bounds["height"]
    for right, down in (5, 5), (-12, 12), (60, 5):
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + right, y + down)
        page.mouse.up()
        press_keys(page)
        assert page.inner_text("#objects .selected .caption") == "a dog" and review.decision_count == 0


@pytest.mark.parametrize("keys", [["a"], ["ArrowLeft"], ["c", "x", "Enter"]])
def test_stale_tab_does_not_decide_on_labels_it_never_displayed(page, serve_dataset, make_review_dataset, decide, keys):
    review = serve_dataset(make_review_dataset())
    decide(review, 0, 0, angles=[200, 0, 0], caption="from another tab")
    saved_decisions = review.decisions_path.read_text()
    press_keys(page, *keys)
    assert "changed outside this tab" in page.inner_text("#error")
    assert page.inner_text("#objects .selected .caption") == "from another tab"
    assert review.decisions_path.read_text() == saved_decisions
    press_keys(page, "Escape", "ArrowLeft")
    assert review.get_objects(0)[0].azimuth == 205


def test_truncated_image_is_skipped_by_next_undecided(page, serve_dataset, make_review_dataset):
    root = make_review_dataset()
    (root / "set-0.png").write_bytes((root / "set-0.png").read_bytes()[:20_000])
    serve_dataset(root)
    press_keys(page, "PageUp")
    assert "set-0.png is missing or cannot be read" in page.inner_text("#error")
    press_keys(page, "o")
    assert page.inner_text("#position") == "Image 2 of 2"
    press_keys(page, "a")
    assert "Undecided objects in missing images: 2" in page.inner_text("#status")


def test_bad_rows_are_preserved_and_repeated_interrupts_still_write(page, start_review_process, make_review_dataset):
    root = make_review_dataset()
    first, second = (root / "metadata.jsonl").read_text().splitlines()
    bad_lines = ['{"file_name": "a.png", "objects": [{"cap', '{"file_name": "b.png", "meta": {"rejected": [{}]}}']
    (root / "metadata.jsonl").write_text("\n".join([first, *bad_lines, second]))
    server = start_review_process(root)
    assert "Invalid rows skipped: 2" in page.inner_text("#bad-rows")
    press_keys(page, "r")
    deadline = time.monotonic() + 60
    while server.poll() is None:
        assert time.monotonic() < deadline
        server.send_signal(signal.SIGINT)
        time.sleep(0.01)
    lines = (root / "metadata.jsonl").read_text().splitlines()
    assert lines[1:3] == bad_lines and len(lines) == 4
    assert [item.category for item in read_dataset(root, strict=False, apply_decisions=False).rows[0].objects] == [
        "dog"
    ]


def test_unapplied_decision_notice_can_be_dismissed(page, serve_dataset, make_review_dataset, decide):
    root = make_review_dataset()
    decide(DatasetReview(root), 0, 1, "reject")
    first, second = read_dataset(root, apply_decisions=False).rows
    write_rows(root, [first.replace(objects=first.objects[:1]), second])
    review = serve_dataset(root)
    assert "fits no object" in page.inner_text("#notice")
    page.click("#dismiss")
    assert page.is_hidden("#notice")
    page.reload()
    press_keys(page)
    assert page.is_hidden("#notice") and review.decision_count == 1
