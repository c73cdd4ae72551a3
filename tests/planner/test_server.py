import json

import pytest

from poseadapter import Layout
from poseadapter.planner import server as server_module

KEY = "sk-test-0123456789"
CHAIR = {"caption": "a red chair", "facing": "right", "x": 25, "y": 50, "width": 30, "height": 40}
BALL = {"caption": "a ball", "facing": "none", "x": 100, "y": 0, "width": 20, "height": 10}
PLAN = {"objects": [CHAIR, BALL], "background": "on grass", "camera": 10}


@pytest.fixture
def plan(cli, chat_server):
    return lambda *arguments: cli("plan", "--server", chat_server.url, "--llm", "planner", *map(str, arguments))


def test_plan_is_converted_to_layout(plan, chat_server):
    chat_server.queue_reply(PLAN)
    layout = Layout.from_json(plan("a chair and a ball").stdout)
    chair, ball = layout.objects
    assert (chair.box, chair.angles) == ((0.1, 0.3, 0.4, 0.7), (270, 10, 0))
    assert (ball.box, ball.angles) == ((0.8, 0, 1, 0.1), None)
    assert layout.full_prompt == "a red chair, a ball, on grass"
    (request,) = chat_server.requests
    assert (request["path"], request["model"]) == ("/v1/chat/completions", "planner")
    assert request["messages"][-1] == {"role": "user", "content": "a chair and a ball"}
    assert request["response_format"]["json_schema"]["strict"]


@pytest.mark.parametrize(
    ("error_responses", "formats"),
    [
        ([(400, "This response_format type is unavailable now")], ["json_schema", "json_object", "json_object"]),
        ([(422, "{}"), (400, "{}")], ["json_schema", "json_object", None, None]),
        ([(500, "json_schema is not one of text, json_object")], ["json_schema", "json_object", "json_object"]),
    ],
)
def test_schema_moves_to_prompt_when_json_schema_is_unsupported(
    plan, chat_server, tmp_path, monkeypatch, error_responses, formats
):
    monkeypatch.setattr(server_module, "MAX_RETRIES", 0)
    for error_response in error_responses:
        chat_server.queue_response(*error_response)
    chat_server.queue_reply(PLAN)
    (tmp_path / "lines.txt").write_text("a chair\na ball")
    result = plan("--from", tmp_path / "lines.txt", "--out", tmp_path / "plans")
    assert [Layout.load(path).objects[0].azimuth for path in result.stdout.split()] == [270, 270]
    assert [request.get("response_format", {}).get("type") for request in chat_server.requests] == formats
    schema = chat_server.requests[0]["response_format"]["json_schema"]["schema"]
    assert chat_server.requests[-1]["messages"][0]["content"].count(json.dumps(schema)) == 1


def test_json_in_a_code_fence_is_read(plan, chat_server):
    chat_server.queue_reply(f"Here it is:\n```json\n{json.dumps(PLAN)}\n```")
    assert len(Layout.from_json(plan("a chair").stdout).objects) == 2


def test_invalid_reply_is_retried_with_validation_error(plan, chat_server):
    chat_server.queue_reply({**PLAN, "objects": [{**CHAIR, "x": 250}]}).queue_reply(PLAN)
    assert plan("a chair").exit_code == 0
    assert "$.objects[0].x" in chat_server.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "it is empty"),
        (None, "it is empty"),
        ("I cannot help.", "not complete JSON"),
        (json.dumps(PLAN)[:-20], "not complete JSON"),
        ({**PLAN, "objects": []}, "$.objects"),
        ({**PLAN, "objects": [{**CHAIR, "facing": "north"}]}, "north"),
    ],
)
def test_invalid_replies_report_cause(plan, chat_server, content, expected_message):
    chat_server.queue_reply(content)
    result = plan("a chair")
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("status", "body", "expected_message", "requests"),
    [
        (200, "", "no chat completion", 1),
        (200, "<html>", "no chat completion", 1),
        (200, '{"choices": []}', "no chat completion", 1),
        (400, "the prompt is too long", "400: the prompt is too long", 3),
        (401, "{}", "POSEADAPTER_API_KEY", 1),
        (404, '{"error": "no such model"}', "no such model", 1),
        (429, "{}", "limiting requests", 4),
        (500, "broken", "500: broken", 4),
    ],
)
def test_server_errors_are_explained(plan, chat_server, status, body, expected_message, requests):
    chat_server.queue_response(status, body)
    result = plan("a chair")
    assert (result.exit_code, len(chat_server.requests)) == (1, requests)
    assert expected_message in result.stderr


def test_rate_limit_honours_retry_after(plan, chat_server):
    chat_server.queue_response(429, headers={"Retry-After": "1"}).queue_reply(PLAN)
    assert plan("a chair").exit_code == 0
    assert chat_server.requests[1]["time"] - chat_server.requests[0]["time"] >= 0.99


def test_unresponsive_server_times_out(plan, chat_server, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_RETRIES", 0)
    chat_server.queue_timeout()
    assert "did not answer within 0.2 s" in plan("a chair", "--timeout", "0.2").stderr


def test_api_key_is_sent_but_never_printed_or_stored(plan, chat_server, monkeypatch, tmp_path):
    monkeypatch.setenv("POSEADAPTER_API_KEY", KEY)
    chat_server.queue_response(403, f"{KEY} is not allowed").queue_reply({**PLAN, "background": KEY})
    failed_result, planned = plan("a chair"), plan("a chair", "--out", tmp_path / "chair.json")
    assert chat_server.requests[0]["headers"]["Authorization"] == f"Bearer {KEY}"
    assert "is not allowed" in failed_result.stderr
    assert KEY not in failed_result.stderr + planned.stderr + (tmp_path / "chair.json").read_text()


def test_openai_environment_credentials_are_not_sent(plan, chat_server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: Bearer {KEY}\nX-Gateway-Key: {KEY}")
    chat_server.queue_reply(PLAN)
    assert plan("a chair").exit_code == 0
    assert KEY not in str(chat_server.requests[0]["headers"])


def test_credentials_in_url_are_rejected_and_not_printed(cli, chat_server):
    result = cli("plan", "a chair", "--llm", "planner", "--server", chat_server.url.replace("//", f"//user:{KEY}@"))
    assert (result.exit_code, chat_server.requests) == (1, [])
    assert KEY not in result.stderr


def test_invalid_input_is_rejected_before_any_request(plan, chat_server, tmp_path):
    (tmp_path / "existing.json").write_text("existing")
    for arguments in [(), (" ",), ("a" * 1001,), ("a chair", "--out", tmp_path / "existing.json")]:
        assert plan(*arguments).stderr.startswith("Error: ")
    assert (chat_server.requests, (tmp_path / "existing.json").read_text()) == ([], "existing")


def test_demo_plans_are_restricted_to_demo_captions(plan, chat_server):
    chat_server.queue_reply(PLAN).queue_reply({**PLAN, "objects": [CHAIR]})
    assert Layout.from_json(plan("a chair", "--for-demo").stdout).full_prompt == "a red chair, on grass"


def test_batch_writes_one_layout_per_line_and_resumes(plan, chat_server, tmp_path):
    lines, output_directory = tmp_path / "lines.txt", tmp_path / "plans"
    lines.write_bytes("\ufeffa chair\r\n\r\na café\r\na ball\r\n".encode())
    chat_server.queue_reply(PLAN).queue_reply("").queue_reply("").queue_reply(PLAN)
    first = plan("--from", lines, "--out", output_directory)
    assert first.stdout.split() == [str(output_directory / "0001.json"), str(output_directory / "0004.json")]
    assert first.exit_code == 1 and "line 3" in first.stderr

    assert plan("--from", lines, "--out", output_directory).exit_code == 0
    assert len(chat_server.requests) == 5
    planned = [Layout.load(path).meta["instruction"] for path in sorted(output_directory.glob("0*.json"))]
    assert planned == ["a chair", "a café", "a ball"]

    lines.write_text("a truck")
    assert "other inputs" in plan("--from", lines, "--out", output_directory).stderr


def test_model_path_is_stripped_from_layout_metadata(cli, chat_server):
    chat_server.queue_reply(PLAN)
    result = cli("plan", "a chair", "--server", chat_server.url, "--llm", "/home/me/models/planner")
    assert chat_server.requests[0]["model"] == "/home/me/models/planner"
    assert Layout.from_json(result.stdout).meta["planner"] == "planner"


def test_output_directory_is_reusable_after_unknown_model_error(cli, plan, chat_server, tmp_path):
    (tmp_path / "lines.txt").write_text("a chair")
    arguments = "--from", tmp_path / "lines.txt", "--out", tmp_path / "plans"
    chat_server.queue_response(404).queue_reply(PLAN)
    assert "404" in cli("plan", "--server", chat_server.url, "--llm", "plannre", *arguments).stderr
    assert plan(*arguments).exit_code == 0
