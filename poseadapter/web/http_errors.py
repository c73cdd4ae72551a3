"""Strict parsing of JSON request bodies, and conversion of exceptions to one error response format."""

import json
import logging
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal
from difflib import get_close_matches
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from poseadapter.errors import PoseAdapterError
from poseadapter.layout import LayoutError
from poseadapter.layout.problems import DUPLICATE_KEY, decode_json

logger = logging.getLogger(__name__)


class ApiError(PoseAdapterError):
    """An error with an explicit HTTP `status`. Any other `PoseAdapterError` maps to 422."""

    def __init__(self, status: HTTPStatus, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class RequestBody(BaseModel):
    """A JSON request body. Unknown and duplicate keys are rejected, since ignoring them would change the result."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        field_names = list(cls.model_fields)
        if not isinstance(data, Mapping):
            raise ValueError(f"Send a JSON object, with the keys {', '.join(field_names)}.")
        for key, value in data.items():
            if value is DUPLICATE_KEY:
                raise ValueError(f"Duplicate key {json.dumps(key[:40])}. Remove one occurrence.")
            if key not in field_names:
                close_matches = get_close_matches(key[:40], field_names, n=1, cutoff=0.7)
                hint = (
                    f'Did you mean "{close_matches[0]}"?'
                    if close_matches
                    else f"The keys are {', '.join(field_names)}."
                )
                raise ValueError(f"Unknown key {json.dumps(key[:40])}. {hint}")
        return {key: value for key, value in data.items() if value is not None}


def build_number_annotations(
    minimum: float = -math.inf, maximum: float = math.inf, integer: bool = False
) -> tuple[Any, Any]:
    """Return pydantic annotations for a number from `minimum` to `maximum`.

    Numeric strings are accepted, because JavaScript numbers cannot represent a 64-bit seed.
    """
    limits = {name: limit for name, limit in {"minimum": minimum, "maximum": maximum}.items() if math.isfinite(limit)}
    range_text = f" from {minimum} to {maximum}" if "maximum" in limits else f" of {minimum} or more" if limits else ""

    def parse_number(value: Any) -> float:
        with suppress(ValueError, ArithmeticError):
            exact = Decimal(str(value))
            if minimum <= exact <= maximum and math.isfinite(exact) and not (integer and exact % 1):
                return int(exact) if integer else float(exact)
        raise ValueError(f"Expected {'an integer' if integer else 'a number'}{range_text}, got {value!r:.40}.")

    return BeforeValidator(parse_number), WithJsonSchema({"type": "integer" if integer else "number", **limits})


@contextmanager
def attribute_errors_to(key: str) -> Iterator[None]:
    """Re-raise a `PoseAdapterError` as a validation error of the request's `key`."""
    try:
        yield
    except PoseAdapterError as error:
        raise RequestValidationError([{"type": "value_error", "loc": ("body", key), "ctx": {"error": error}}]) from None


class Cause(BaseModel):
    """One error in a request."""

    message: str
    key: str | None = Field(default=None, description="The request key that caused the error.")
    object: int | None = Field(default=None, description="The zero-based index of the object that caused it.")


class Failure(BaseModel):
    """The body of every error response."""

    error: str = Field(description="All error messages, one per line.")
    problems: list[Cause]


def build_error_response(error: Exception) -> Response:
    status, headers = HTTPStatus.UNPROCESSABLE_ENTITY, None
    if isinstance(error, ApiError):
        status, headers = error.status, error.headers
    elif isinstance(error, HTTPException):
        status, headers = HTTPStatus(error.status_code), error.headers
        error = PoseAdapterError(f"{status.phrase}.")
    elif not isinstance(error, PoseAdapterError | RequestValidationError):
        # For example a full disk or a GPU out-of-memory error, after which a smaller request can succeed.
        logger.error("A request failed", exc_info=error)
        status, error = HTTPStatus.INTERNAL_SERVER_ERROR, RuntimeError(f"{type(error).__name__}: {error!s:.300}")
    keyed_errors = (
        list(_iter_validation_errors(error)) if isinstance(error, RequestValidationError) else [(None, error)]
    )
    lines, causes = [], []
    for key, cause in keyed_errors:
        if isinstance(cause, LayoutError):
            lines.append(str(cause))
            causes += [Cause(message=p.message, key=key, object=p.object_index) for p in cause.problems]
        else:
            lines.append(f"{key}: {cause}" if key else str(cause))
            causes.append(Cause(message=str(cause), key=key))
    # ASCII escaping allows a message to contain a lone surrogate.
    content = json.dumps(Failure(error="\n".join(lines), problems=causes).model_dump())
    return Response(content, status, headers, "application/json")


def _iter_validation_errors(error: RequestValidationError) -> Iterator[tuple[str | None, Exception]]:
    for detail in error.errors():
        key = ".".join(map(str, detail["loc"][1:])) or None
        if detail["type"] == "value_error":
            yield key, detail["ctx"]["error"]
        elif detail["type"] == "missing":
            yield key, ValueError("it is missing." if key else "Send a JSON object.")
        else:
            yield key, ValueError(f"{detail['msg']}, got {detail['input']!r:.40}.")


class _StrictRequest(Request):
    decoded: Any = None

    async def json(self) -> Any:
        return self.decoded


class JsonRoute(APIRoute):
    """A route that decodes JSON with the layout decoder, and converts any exception to an error response."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        default_handler: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_request(original_request: Request) -> Response:
            request = _StrictRequest(original_request.scope, original_request.receive)
            try:
                if request.method == "POST" and (body := await request.body()):
                    request.decoded = decode_json(body, "The request")
                return await default_handler(request)
            except ClientDisconnect:
                return Response(status_code=HTTPStatus.BAD_REQUEST)
            except Exception as error:
                return build_error_response(error)

        return handle_request
