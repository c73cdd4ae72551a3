"""Layout validation errors, which report the file, the object, the cause and the fix."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from poseadapter.errors import PoseAdapterError

MAX_REPORTED_PROBLEMS = 10
DUPLICATE_KEY = object()  # Sentinel value of a duplicated JSON key; the schema reports it with its location.


@dataclass(frozen=True)
class Problem:
    """One validation error. `object_index` is zero-based, and None for an error in a top-level field."""

    message: str
    object_index: int | None = None
    caption: str | None = None

    def __str__(self) -> str:
        if self.object_index is None:
            return self.message
        name = f' ("{self.caption:.60}")' if self.caption else ""
        return f"object {self.object_index + 1}{name}: {self.message}"


class OutOfViewProblem(Problem):
    """A 3D object that the camera does not see."""


class LayoutError(PoseAdapterError):
    """Raised for an invalid layout. `problems` lists every validation error."""

    def __init__(self, source: str, problems: Sequence[Problem]) -> None:
        super().__init__(source, problems)
        self.source, self.problems = source, list(problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:MAX_REPORTED_PROBLEMS]]
        if len(self.problems) > MAX_REPORTED_PROBLEMS:
            lines.append(f"and {len(self.problems) - MAX_REPORTED_PROBLEMS} more")
        return f"{self.source}: {lines[0]}" if len(lines) == 1 else "\n  ".join([f"{self.source}:", *lines])


class ObjectProblemsError(ValueError):
    """Raised by a validator of the whole layout, to report `problems` that belong to individual objects."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("; ".join(map(str, problems)))
        self.problems = problems


def decode_json(content: str | bytes, source: str) -> Any:
    """Parse `content` as JSON. Duplicate keys get the value `DUPLICATE_KEY` instead of the last value."""
    try:
        return json.loads(content, object_pairs_hook=_mark_duplicate_keys)
    except json.JSONDecodeError as error:
        problem = _describe_syntax_error(error)
    except UnicodeDecodeError:
        problem = Problem("it is not Unicode text. Save the layout as JSON, in UTF-8.")
    except RecursionError, ValueError:
        problem = Problem("it has nesting too deep or numbers too long to parse. Check the file.")
    raise LayoutError(source, [problem])


def _mark_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        result[key] = DUPLICATE_KEY if key in result else value
    return result


def _describe_syntax_error(error: json.JSONDecodeError) -> Problem:
    if not error.doc.strip():
        return Problem('it is empty. Write a layout such as {"objects": [{"caption": "a red truck"}]}.')
    if error.msg == "Extra data" and error.doc[error.pos] == "{":
        return Problem(
            f"it contains several layouts, with the second on line {error.lineno}, as a dataset's metadata.jsonl does. "
            "Pass the dataset's directory to a command that accepts one, or save each layout in a separate file."
        )
    location = f"line {error.lineno}, column {error.colno}"
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        message = f"the JSON is truncated at {location}. Restore the rest, and close each quote and bracket."
    else:
        message = (
            f"not valid JSON at {location} ({error.msg}). Use straight double quotes and commas between items, "
            "with no comments, no Markdown fence, and no comma before a closing bracket."
        )
    objects_prefix = error.doc[: error.pos].partition('"objects"')[2]
    is_inside_object = objects_prefix.count("{") > objects_prefix.count("}")
    return Problem(message, objects_prefix.count("{") - 1 if is_inside_object else None)


def convert_validation_error(error: ValidationError, data: Any) -> list[Problem]:
    """Convert Pydantic's `error` for the input `data` into problems that name the object and the key."""
    problems: list[Problem] = []
    for details in error.errors():
        if isinstance(cause := details.get("ctx", {}).get("error"), ObjectProblemsError):
            problems += cause.problems
            continue
        path = details["loc"]
        index = path[1] if len(path) > 1 and path[0] == "objects" and isinstance(path[1], int) else None
        keys = path if index is None else path[2:]
        if details["type"] == "value_error":
            message = str(details["ctx"]["error"])
        elif details["type"] == "missing":
            message = 'it is missing. Describe the object, as in "caption": "a red truck".'
        else:
            message = f"{details['msg']}. `poseadapter layout schema` prints the schema."
        raw_object = data["objects"][index] if index is not None else None
        caption = raw_object.get("caption") if isinstance(raw_object, dict) else None
        problems.append(
            Problem(
                ": ".join([*map(str, keys[: 2 if keys[:1] == ("camera",) else 1]), message]),
                index,
                caption.strip() if isinstance(caption, str) else None,
            )
        )
    return problems
