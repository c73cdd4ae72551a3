"""User errors, which commands print as a single message without a traceback."""

from importlib.util import find_spec


class PoseAdapterError(ValueError):
    """Bad input or a missing prerequisite. The message names the cause and the fix."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise `PoseAdapterError` unless all `modules`, which the optional `extra` provides, are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise PoseAdapterError(
            f"This needs the '{extra}' extra ({', '.join(missing)} not found). "
            f'In the PoseAdapter checkout, run: pip install ".[{extra}]"'
        )
