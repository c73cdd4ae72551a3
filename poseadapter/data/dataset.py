"""The dataset format: a directory of images, and a `metadata.jsonl` whose rows are layouts with a `file_name`."""

import io
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from poseadapter.data.decisions import DecisionStore
from poseadapter.data.row_digests import METADATA_NAME
from poseadapter.errors import PoseAdapterError
from poseadapter.io.files import encode_content, replace_atomically
from poseadapter.layout import Layout, LayoutError, Problem

logger = logging.getLogger(__name__)

_ROW_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)


@dataclass
class Dataset:
    """The valid `rows` of a dataset, and in `problems` an error message for each invalid row."""

    root: Path
    rows: list[Layout]
    problems: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def get_image_path(self, row: Layout) -> Path:
        """Return the path of the image of `row`."""
        return self.root / str(row.file_name)


def read_dataset(root: str | Path, strict: bool = True, apply_decisions: bool = True) -> Dataset:
    """Read all rows of the dataset at `root`, with saved review decisions applied if `apply_decisions`.

    Invalid rows raise an error if `strict`, and are otherwise listed in the result's `problems`.
    """
    problems: list[str] = []
    rows = list((iter_rows if apply_decisions else iter_stored_rows)(root, problems))
    if strict and problems:
        raise PoseAdapterError("\n".join([f"{root} has {len(problems):,} bad rows:", *problems]))
    return Dataset(Path(root), rows, problems)


def iter_rows(root: str | Path, problems: list[str] | None = None) -> Iterator[Layout]:
    """Yield the rows of the dataset at `root`, applying saved review decisions that are not in the file yet.

    An invalid row raises an error, unless `problems` is a list, to which its message is appended.
    """
    root, unapplied = Path(root), list[str]()
    decisions = DecisionStore.from_dataset(root)
    if not len(decisions):
        yield from iter_stored_rows(root, problems)
        return
    yield from iter_stored_rows(
        root, problems, lambda row: decisions.apply_to_row(row, root / str(row.file_name), unapplied)
    )
    if unapplied:
        logger.warning(f"{len(unapplied):,} review decisions on {root} are not applied. The first: {unapplied[0]}")


def iter_stored_rows(
    root: str | Path, problems: list[str] | None = None, transform: Callable[[Layout], Layout] = lambda row: row
) -> Iterator[Layout]:
    """Yield `transform(row)` for each stored row, without applying decisions. `problems` is as in `iter_rows`."""
    path = get_metadata_path(Path(root))
    for line_number, line in iter_lines(path):
        try:
            yield transform(parse_row(line, f"{path}, line {line_number}"))
        except LayoutError as error:
            if problems is None:
                raise
            problems.append(str(error))


def get_metadata_path(root: Path) -> Path:
    """Return the path of `metadata.jsonl` in `root`. Raise if it does not exist."""
    if not (root / METADATA_NAME).is_file():
        raise PoseAdapterError(
            f"{root} is not a dataset: it has no {METADATA_NAME}. `poseadapter dataset --help` lists ways to make one."
        )
    return root / METADATA_NAME


def write_rows(root: str | Path, rows: Iterable[Layout]) -> None:
    """Atomically replace the rows of the dataset at `root`."""
    with replace_atomically(Path(root) / METADATA_NAME) as scratch, scratch.open("wb") as file:
        file.writelines(map(serialize_row, rows))


def serialize_row(row: Layout) -> bytes:
    """Serialise `row` as one line of `metadata.jsonl`."""
    return serialize_row_dict(row.to_dict())


def serialize_row_dict(data: dict[str, Any]) -> bytes:
    """Return `serialize_row` of the row whose `to_dict` is `data`."""
    return encode_content(_ROW_ENCODER.encode(data) + "\n")


def iter_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each non-blank line of the Unicode file at `path`."""
    with path.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
        try:
            yield from ((line_number, line) for line_number, line in enumerate(text, 1) if line.strip())
        except UnicodeError:
            raise PoseAdapterError(f"{path} is not Unicode text. Save it as UTF-8.") from None


def parse_row(line: str, source: str) -> Layout:
    """Parse one `line` of `metadata.jsonl`. On failure, raise a `LayoutError` that names the line as `source`."""
    try:
        row = Layout.from_json(line, source)
    except LayoutError as error:
        if not any(f'unknown key "{key}"' in str(error) for key in ("text", "caption")):
            raise
        hint = "If this is a directory of captioned images, convert it with `poseadapter dataset images`."
        raise LayoutError(source, [*error.problems, Problem(hint)]) from None
    if not row.file_name:
        raise LayoutError(source, [Problem('it has no "file_name". Add the path of its image inside the dataset.')])
    name = PureWindowsPath(row.file_name)  # accepts both path separators
    if name.anchor or ".." in name.parts or "\0" in row.file_name:
        raise LayoutError(source, [Problem(f"file_name {row.file_name!r} leaves the dataset. Give a path inside it.")])
    return row if "\\" not in row.file_name else row.replace(file_name=name.as_posix())
