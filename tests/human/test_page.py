import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from poseadapter.evaluation.human.answers import AnswerStore
from poseadapter.evaluation.human.results import compute_results
from poseadapter.layout import Layout

pytestmark = pytest.mark.slow

# Tests whether a corner pixel of the first displayed image is more green than red.
IS_GREEN_SCRIPT = """() => {
  const context = new OffscreenCanvas(8, 8).getContext("2d");
  context.drawImage(document.querySelector("#images img"), 0, 0, 8, 8);
  const [red, green] = context.getImageData(7, 7, 1, 1).data;
  return green > red;
}"""
# Counts the elements whose centre is neither scrolled out of view nor covered.
VISIBLE_COUNT_SCRIPT = """(selector) => [...document.querySelectorAll(selector)].filter((element) => {
  const { x, y, width, height } = element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}).length"""


@pytest.fixture
def start_rating_process(benchmark_directory):
    processes = []

    def start_process(task, port=0):
        options = ["--images", "ours", "--images", "rival=theirs", "--out", task, "--port", str(port)]
        command = [sys.executable, "-m", "poseadapter", "rate", task, "layouts", *options]
        processes.append(subprocess.Popen(command, cwd=benchmark_directory, stdout=subprocess.PIPE, text=True))
        return processes[-1], processes[-1].stdout.readline()

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def join_session(page, url, name):
    page.goto(url)
    page.fill("#rater", name)
    press_key(page, "Enter")


def press_key(page, key):
    page.keyboard.press(key)
    page.wait_for_selector("body[aria-busy=false]")


def test_two_raters_verify_orientations_concurrently(benchmark_directory, start_rating_process, page, caption):
    server, url = start_rating_process("orientation")
    other_page, subjects = page.context.new_page(), set()
    join_session(page, url, "Yan")
    join_session(other_page, url, "Uni")
    for _ in range(8):
        subjects.add(page.text_content("#subject"))
        assert page.locator("#subject *").count() == 0
        assert "rival" not in page.content()
        press_key(page, "y" if page.evaluate(IS_GREEN_SCRIPT) else "n")
        press_key(other_page, "y")
    assert caption in subjects
    assert page.is_visible("#done")
    server.kill()
    method_results = compute_results(benchmark_directory / "orientation")
    assert [
        (method_results[method]["rows"][0]["percent"], method_results[method]["raters"]) for method in method_results
    ] == [(100, 2), (50, 2)]


def test_repeated_input_records_one_answer_despite_latency_and_restart(
    benchmark_directory, start_rating_process, page, slow_network
):
    server, url = start_rating_process("orientation")
    join_session(page, url, "Yan")
    for answer_count, gesture in enumerate(
        [lambda: page.dblclick("#yes", delay=60), lambda: page.keyboard.type("yy", delay=120)], 1
    ):
        gesture()
        page.wait_for_selector("body[aria-busy=false]")
        assert page.inner_text("#progress") == f"{answer_count} of 8 answered"
        slow_network(page)
    question = page.get_attribute("#images img", "src")
    server.kill()
    server.wait()
    press_key(page, "n")
    assert "Not saved" in page.inner_text("#error")
    start_rating_process("orientation", urlsplit(url).port)
    press_key(page, "n")
    ((key, passed),) = list(AnswerStore(benchmark_directory / "orientation").by_rater["yan"].items())[2:]
    assert key in question and not passed


def test_study_resumes_under_same_rater_name(benchmark_directory, start_rating_process, page):
    server, url = start_rating_process("study")
    join_session(page, url, "Yan")
    for key in "yynu":
        press_key(page, key)
    question = page.inner_text("#task")
    join_session(page, url, " yan ")
    assert '"yan" is rating already' in page.inner_text("#error") and page.is_hidden("#task")
    page.click("#resume")
    page.wait_for_selector("body[aria-busy=false]")
    assert page.inner_text("#name") == "Rating as yan"
    assert (page.inner_text("#progress"), page.inner_text("#task")) == ("2 of 20 answered", question)
    for _ in range(18):
        page.click("#no" if "box" in page.inner_text("#question") else "#yes")
        page.wait_for_selector("body[aria-busy=false]")
    server.send_signal(signal.SIGTERM)
    assert "position" in server.communicate()[0]
    overall = {
        row["metric"]: row["percent"]
        for row in compute_results(benchmark_directory / "study")["ours"]["rows"]
        if row["subset"] == "overall"
    }
    assert overall == {"text": 100, "orientation": 100, "position": 0}


def test_study_lists_every_object_of_a_crowded_image(benchmark_directory, start_rating_process, page, tmp_path):
    objects = [
        {
            "caption": f"a wooden chair, number {n}",
            "box": [n % 4 / 4, n // 4 / 4, (n % 4 + 1) / 4, (n // 4 + 1) / 4],
            "azimuth": 22 * n,
        }
        for n in range(16)
    ]
    for file in (benchmark_directory / "layouts").iterdir():
        Layout.parse({"objects": objects}).save(file)
    page.set_viewport_size({"width": 1280, "height": 720})
    join_session(page, start_rating_process("study")[1], "ada")
    press_key(page, "y")
    assert page.inner_text("#question") == "Does every object face as asked?"
    assert page.evaluate(VISIBLE_COUNT_SCRIPT, "#directions li") == 16
    assert page.evaluate(VISIBLE_COUNT_SCRIPT, "#question, #yes, #images img") == 4
    assert page.locator("#images img").first.bounding_box()["height"] > 280
