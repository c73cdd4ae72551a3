"""Reading of CSV files and Excel workbooks as rows of text cells."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

lazy import openpyxl

from poseadapter.data.image_files import STORED_SUFFIXES
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io.files import read_text

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_IMAGE_CELL = rf"\n[^\n]*(?:{'|'.join(map(re.escape, STORED_SUFFIXES))})\"?\s*"
_UNCLOSED_QUOTE_ERROR = "opens a quote that it does not close. Add the closing quote, or remove the opening one."


class Line(NamedTuple):
    """A row of cells. `error` describes a parsing problem, and is raised only if the row turns out to be data."""

    location: str
    cells: list[str]
    error: str | None = None


def is_workbook(path: Path) -> bool:
    """Return whether `path` is an Excel workbook, whose candidate tables are sheets and not delimiter choices."""
    return path.suffix.lower() in _WORKBOOK_SUFFIXES


def iter_candidate_tables(path: Path) -> Iterator[Iterator[Line]]:
    """Return the candidate tables of `path`: one per visible sheet of a workbook, or one per CSV delimiter."""
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise PoseAdapterError(f"{path} is a spreadsheet in an unsupported format. Save it as .xlsx or as CSV.")
    if is_workbook(path):
        return _iter_sheets(path)
    lines = [line.removesuffix("\n") + "\n" for line in io.StringIO(read_text(path), newline=None)]
    return (_iter_csv_lines(lines, delimiter, path) for delimiter in ",;\t|")


def _iter_csv_lines(lines: list[str], delimiter: str, path: Path) -> Iterator[Line]:
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            unclosed = any("\n" in cell for cell in cells) and _has_unclosed_quote(
                lines[start : reader.line_num], cells, delimiter
            )
            yield Line(
                f"{path}, line {start + 1}",
                [cell.strip() for cell in cells],
                _UNCLOSED_QUOTE_ERROR if unclosed else None,
            )
            start = reader.line_num
    except csv.Error as error:  # a cell exceeds the field size limit
        yield Line(
            f"{path}, line {start + 1}", [], _UNCLOSED_QUOTE_ERROR if '"' in lines[start] else f"is not CSV: {error}."
        )


def _has_unclosed_quote(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Return whether the line break in one of `cells` results from an unbalanced quote that merged several `lines`."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # A second stray quote, such as an inch mark, closes the first. The rows between them still name their images.
    return any(re.search(_IMAGE_CELL + re.escape(delimiter), cell, re.IGNORECASE) for cell in cells)


def _iter_sheets(path: Path) -> Iterator[Iterator[Line]]:
    require_extra("dataset", "openpyxl")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and drop-down lists, which are not needed
            values, formulas = (openpyxl.load_workbook(path, data_only=computed) for computed in (True, False))
    except (OSError, BadZipFile, KeyError, ParseError, ValueError) as error:
        raise PoseAdapterError(f"{path} cannot be read as an Excel workbook: {error}") from None
    for sheet in values.worksheets:
        if sheet.sheet_state == "visible":
            yield _iter_sheet_lines(sheet, formulas[sheet.title], f"{path}, sheet {sheet.title}")


def _iter_sheet_lines(sheet: Any, formulas: Any, location: str) -> Iterator[Line]:
    for merged in list(sheet.merged_cells.ranges):  # a name merged down a column belongs to each of those rows
        value = sheet.cell(merged.min_row, merged.min_col).value
        sheet.unmerge_cells(merged.coord)
        for row in range(merged.min_row, merged.max_row + 1):
            sheet.cell(row, merged.min_col).value = value
    for row_number, cells in enumerate(sheet.iter_rows(), 1):
        # A script that writes a formula stores no result. Excel marks a result that is empty as text.
        empty_cells = (cell.coordinate for cell in cells if cell.value is None and cell.data_type == "n")
        unevaluated = next((name for name in empty_cells if formulas[name].data_type == "f"), None)
        error = unevaluated and f"has a formula with no result in {unevaluated}. Open the file in Excel and save it."
        yield Line(f"{location}, row {row_number}", [_format_cell(cell) for cell in cells], error)


def _format_cell(cell: Any) -> str:
    if isinstance(cell.value, float | int) and "%" in cell.number_format:
        return f"{cell.value * 100:.8f}%"
    if isinstance(cell.value, float) and not cell.value.is_integer():
        return f"{cell.value:.10f}"  # three decimals would look like a thousands separator
    return "" if cell.value is None else str(cell.value).strip()
