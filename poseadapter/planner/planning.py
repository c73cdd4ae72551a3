"""Conversion of an instruction to a validated layout, independent of the language model backend."""

import json
from typing import Any, Protocol

lazy import jsonschema

from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.layout import Layout
from poseadapter.planner.prompt import Message, build_messages
from poseadapter.planner.schema import Limits, build_plan_schema, convert_plan_to_layout

MAX_INSTRUCTION_LENGTH = 1000
MAX_ATTEMPTS = 2


class PlanError(PoseAdapterError):
    """The model's reply is not a valid plan. Other instructions may still succeed."""


class LanguageModel(Protocol):
    name: str

    def generate_reply(self, messages: list[Message], schema: dict[str, Any]) -> str:
        """Return the assistant's reply to `messages`, which should be JSON that conforms to `schema`."""


def check_instruction(instruction: str) -> None:
    if not instruction.strip():
        raise PoseAdapterError('The instruction is empty. Try "two chairs facing each other".')
    if len(instruction) > MAX_INSTRUCTION_LENGTH:
        raise PoseAdapterError(
            f"The instruction has {len(instruction)} characters; the limit is {MAX_INSTRUCTION_LENGTH}."
        )


def plan(instruction: str, llm: LanguageModel, limits: Limits | None = None) -> Layout:
    """Generate a layout for `instruction` with `llm` (section 3.5 of the paper).

    An invalid reply is retried once, with the validation error appended to the conversation.
    """
    check_instruction(instruction)
    require_extra("planner", "jsonschema")
    instruction, limits = instruction.strip(), limits or Limits()
    schema, messages = build_plan_schema(limits), build_messages(instruction, limits)
    for _ in range(MAX_ATTEMPTS):
        reply = llm.generate_reply(messages, schema)
        try:
            # Servers that ignore the schema tend to wrap their JSON in prose or a code fence.
            parsed_reply = json.loads(reply[reply.find("{") : reply.rfind("}") + 1])
            jsonschema.validate(parsed_reply, schema)
            return convert_plan_to_layout(parsed_reply, {"instruction": instruction, "planner": llm.name})
        except json.JSONDecodeError:
            error_message = "it is not complete JSON" if reply.strip() else "it is empty"
        except jsonschema.ValidationError as error:
            error_message = f"at {error.json_path}, {error.message[:200]}"
        except PoseAdapterError as error:
            error_message = str(error)
        messages = [
            *messages,
            {"role": "assistant", "content": reply or "{}"},
            {"role": "user", "content": f"That reply cannot be used: {error_message}. Reply again, with JSON alone."},
        ]
    raise PlanError(f"{llm.name} returned no valid layout in {MAX_ATTEMPTS} attempts. Last error: {error_message}.")
