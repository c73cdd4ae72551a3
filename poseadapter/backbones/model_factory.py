"""What miniatures and benchmarks require of a model family."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar


class ModelFactory(ABC):
    """Builds the components of one family from its real classes, without loading weights."""

    sizes: ClassVar[dict[str, dict[str, Any]]]  # the dimensions of "full", "small" and "tiny"

    @abstractmethod
    def create_components(self, size: dict[str, Any], **transformer_options: Any) -> dict[str, Any]:
        """Create a pipeline's components at `size`, an entry of `sizes`. Callers construct them on the meta device."""
