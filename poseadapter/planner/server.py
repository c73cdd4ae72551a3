"""A language model behind an OpenAI-compatible server."""

import json
import os
import re
from typing import Any, cast
from urllib.parse import urlsplit

import openai

from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.errors import PoseAdapterError
from poseadapter.planner.prompt import Message

# Not OPENAI_API_KEY: a key for one service must not reach whichever server is named next.
API_KEY_VARIABLE = "POSEADAPTER_API_KEY"
MAX_RETRIES = 3
MIN_REDACTED_KEY_LENGTH = 8
# The client adds others from OPENAI_* variables: an account's ids, or a gateway's keys.
ALLOWED_HEADERS = ("accept", "authorization", "content-type", "user-agent")
# From the most constrained reply to the least. The planner checks every reply against the schema itself.
_RESPONSE_FORMATS = ("json_schema", "json_object", "text")
_FORMAT_ERROR_PATTERN = re.compile(
    r"response.?format|json.?(schema|object|mode)|structured.?output|grammar|guided", re.I
)


class ServerModel:
    """A remote language model. The client retries timeouts, rate limits and 5xx errors, honouring `Retry-After`."""

    def __init__(self, name: str, url: str, timeout: float) -> None:
        self.name, self.url, self.timeout = (
            get_portable_name(name),
            url,
            timeout,
        )  # vLLM names a local model by its path
        self._model, self._format_index = name, 0
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise PoseAdapterError(f"{API_KEY_VARIABLE} must contain only printable ASCII characters.")
        if "@" in url or "?" in url:
            raise PoseAdapterError(
                f"The server URL must not contain credentials or a query. Put the key in {API_KEY_VARIABLE}."
            )
        try:
            url_parts = urlsplit(url)
            is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise PoseAdapterError(
                f"{url!r} is not a valid server URL. Expected a URL such as http://localhost:8000/v1."
            )
        key = self._key or "none"
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key,
            default_headers={"Authorization": f"Bearer {key}"},
            timeout=timeout,
            max_retries=MAX_RETRIES,
        )

    def generate_reply(self, messages: list[Message], schema: dict[str, Any]) -> str:
        for format_index in range(self._format_index, len(_RESPONSE_FORMATS)):
            try:
                response = self._send_request(messages, schema, _RESPONSE_FORMATS[format_index])
                self._format_index = format_index  # later requests start with the format that worked
                break
            except openai.APIError as error:
                if _RESPONSE_FORMATS[format_index] == "text" or not _is_format_error(error):
                    raise PoseAdapterError(self._format_error(error)) from None
        try:
            content = response.http_response.json()["choices"][0]["message"]["content"]
        except ValueError, LookupError, TypeError:
            raise PoseAdapterError(
                f"{self.url} answered with no chat completion. Such addresses usually end in /v1."
            ) from None
        return self._redact_key(content) if isinstance(content, str) else ""

    def _send_request(self, messages: list[Message], schema: dict[str, Any], format_type: str) -> Any:
        response_format: Any = openai.Omit() if format_type == "text" else {"type": format_type}
        if format_type == "json_schema":
            response_format["json_schema"] = {"name": "plan", "schema": schema, "strict": True}
        else:  # the server does not enforce the schema, so it is added to the system prompt
            system_prompt = f"{messages[0]['content']}\nYour JSON must fit this schema: {json.dumps(schema)}"
            messages = [messages[0] | {"content": system_prompt}, *messages[1:]]
        return self._client.chat.completions.with_raw_response.create(
            model=self._model,
            messages=cast(Any, messages),
            response_format=response_format,
            extra_headers={
                name: openai.Omit() for name in self._client.default_headers if name.lower() not in ALLOWED_HEADERS
            },
        )

    def _format_error(self, error: openai.APIError) -> str:
        if isinstance(error, openai.APITimeoutError):
            return f"{self.url} did not answer within {self.timeout:g} s. Raise --timeout if it is only slow."
        if isinstance(error, openai.AuthenticationError):
            return f"{self.url} requires a valid API key (401). Put it in the environment variable {API_KEY_VARIABLE}."
        if isinstance(error, openai.RateLimitError):
            return f"{self.url} is limiting requests, or the quota is exhausted (429). Run the command again later."
        if isinstance(error, openai.APIStatusError):
            return f"{self.url} answered {error.status_code}: {self._redact_key(error.response.text)[:300]}"
        return f"Cannot reach {self.url}. Is the server running?"

    def _redact_key(self, text: str) -> str:
        # Local servers use placeholder keys such as "x", and redacting those would corrupt every reply.
        return text.replace(self._key, "***") if len(self._key) >= MIN_REDACTED_KEY_LENGTH else text


def _is_format_error(error: openai.APIError) -> bool:
    """Return whether `error` may be a rejection of `response_format`. Many servers send 400 or 422 with no reason."""
    if not isinstance(error, openai.APIStatusError):
        return False
    return error.status_code in (400, 422) or (
        error.status_code >= 500 and bool(_FORMAT_ERROR_PATTERN.search(error.response.text))
    )
