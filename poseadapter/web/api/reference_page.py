"""The API's reference page, rendered from its OpenAPI schema. It has no script, and loads nothing from other hosts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

REFERENCE_URL = "/docs"

type Schema = dict[str, Any]


def add_reference_page(app: FastAPI) -> None:
    """Serve the reference page of `app` at `REFERENCE_URL`."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"format_type": _format_type, "format_text": _format_text}

    @app.get(REFERENCE_URL, include_in_schema=False)
    def get_reference_page(request: Request) -> HTMLResponse:
        openapi = app.openapi()
        operations = list(_iter_operations(openapi))
        body_schemas = [operation["body"] for operation in operations]
        schemas = {name: item for name, item in openapi["components"]["schemas"].items() if item not in body_schemas}
        template = environment.get_template("reference.html")
        return HTMLResponse(template.render(url=request.base_url, operations=operations, schemas=schemas))


def _iter_operations(openapi: Schema) -> Iterator[Schema]:
    """Yield each operation of `openapi`, with its `method`, its `path` and the schema of its `body`, if any."""
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            body = None
            if "requestBody" in operation:
                reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
                body = openapi["components"]["schemas"][reference.rpartition("/")[2]]
            yield {"parameters": [], **operation, "method": method.upper(), "path": path, "body": body}


def _format_text(text: str) -> Markup:
    """Escape `text`, and mark up its spans in backticks as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(text)))


def _format_type(schema: Schema) -> Markup:
    """Describe the values that `schema` accepts, with a link for each named schema."""
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        options = (_format_type(option) for option in schema["anyOf"] if option.get("type") != "null")
        return Markup(" or ").join(dict.fromkeys(options))
    if "enum" in schema or "const" in schema:
        return escape(", ".join(map(json.dumps, schema.get("enum") or [schema["const"]])))
    if "prefixItems" in schema:
        return Markup("[{}]").format(Markup(", ").join(map(_format_type, schema["prefixItems"])))
    if "items" in schema:
        count = schema.get("maxItems")
        prefix = "" if count is None else f"{count} × " if count == schema.get("minItems") else f"up to {count} "  # noqa: RUF001
        return Markup("array of {}{}").format(prefix, _format_type(schema["items"]))
    if "properties" in schema:
        return escape(f"{{{', '.join(schema['properties'])}}}")
    operators = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = [f"{operator} {schema[key]:.6g}" for key, operator in operators.items() if key in schema]
    kind = schema.get("type", "any")
    return escape(", ".join([kind if isinstance(kind, str) else " or ".join(kind), *bounds]))
