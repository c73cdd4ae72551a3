"""Layout generation from a text instruction with a language model."""

from dataclasses import dataclass

from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.planner.planning import LanguageModel, PlanError, check_instruction, plan
from poseadapter.planner.schema import Limits
lazy from poseadapter.planner.local import LocalModel
lazy from poseadapter.planner.server import ServerModel

__all__ = ["LanguageModel", "Limits", "PlanError", "PlannerOptions", "check_instruction", "load_llm", "plan"]

DEFAULT_LLM = "Qwen/Qwen2.5-1.5B-Instruct"


@dataclass(frozen=True)
class PlannerOptions:
    """`llm` is a Hub id or a directory or, with `server`, the model name on that server."""

    llm: str | None = None
    server: str | None = None
    timeout: float = 300
    device: str | None = None

    def __post_init__(self) -> None:
        if self.server and not self.llm:
            raise PoseAdapterError("--server needs --llm, the name of a model on that server.")
        if not 0 < self.timeout <= 86_400:
            raise PoseAdapterError(f"Expected 0 < --timeout <= 86400 seconds, got {self.timeout:g}.")

    @property
    def name(self) -> str:
        return self.llm or DEFAULT_LLM


def load_llm(options: PlannerOptions) -> LanguageModel:
    if options.server:
        require_extra("planner", "openai", "jsonschema")
        return ServerModel(options.name, options.server, options.timeout)
    require_extra("planner", "llguidance", "jsonschema")
    return LocalModel(options.name, options.device, options.timeout)
