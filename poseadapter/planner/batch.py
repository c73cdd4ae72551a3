"""Batch planning of one layout per line of a text file, for the paper's user study (section 5.4)."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.output_directory import lock_output_directory
from poseadapter.planner.planning import LanguageModel, PlanError, check_instruction, plan
from poseadapter.planner.schema import Limits

MAX_FILE_BYTES = 4 * 2**20


def read_instructions(path: Path) -> dict[int, str]:
    """Return the instructions in `path`, keyed by line number. Blank lines are skipped."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise PoseAdapterError(f"{path} is over 4 MB. Split it into smaller files.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise PoseAdapterError(f"{path} is not UTF-8 text. Save it as UTF-8, with one instruction a line.") from None
    instructions = {line_number: line.strip() for line_number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not instructions:
        raise PoseAdapterError(f"{path} contains no instructions. Write one on each line.")
    for line_number, instruction in instructions.items():
        try:
            check_instruction(instruction)
        except PoseAdapterError as error:
            raise PoseAdapterError(f"{path}, line {line_number}: {error}") from None
    return instructions


def plan_instructions(
    instructions: dict[int, str],
    output_directory: Path,
    llm_name: str,
    load_llm: Callable[[], LanguageModel],
    limits: Limits,
) -> Iterator[Path | PlanError]:
    """Yield the layout path or the `PlanError` of each instruction. Layouts from a previous run are reused."""
    inputs = {"instructions": hash_json(instructions), "llm": get_portable_name(llm_name), "limits": asdict(limits)}
    get_llm = cache(load_llm)
    with lock_output_directory(output_directory, "plan", inputs):
        for line_number, instruction in instructions.items():
            path = output_directory / f"{line_number:04d}.json"
            try:
                if not path.exists():
                    plan(instruction, get_llm(), limits).save(path)
                yield path
            except PlanError as error:
                yield PlanError(f"line {line_number}: {error}")
