"""Import and fingerprint the functions and classes that a user names in a setting."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from poseadapter.errors import PoseAdapterError
from poseadapter.io.fingerprints import hash_json

_LIBRARY_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})  # of any environment on `sys.path`
_CONSTANT_TYPES = bool | int | float | complex | str | bytes | None
_MAX_ARRAY_SIZE = 4096  # larger arrays, such as the weights of a perceptual loss, are identified by type only


def import_user_object(name: str, setting: str, remedy: str) -> Any:
    """Import `name` from an installed module or the working directory. The error names `setting` and `remedy`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise PoseAdapterError(f"{setting}={name} cannot be imported: {error}. {remedy}") from None


def compute_code_fingerprint(target: Any) -> str:
    """Return a hash of the function or class `target`, and of the user's functions and constants that it references.

    It hashes the loaded bytecode, so it covers notebook cells, and ignores comments, docstrings and unreferenced code.
    Fingerprints are comparable only within one minor version of Python.
    """
    package = (getattr(target, "__module__", None) or "").partition(".")[0]
    return hash_json(_CodeSerializer(package).serialize(target))[:16]


class _CodeSerializer:
    """Converts objects to JSON values. Libraries other than `package` are identified by name."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.visited: dict[tuple[int, tuple[str, ...]], Any] = {}  # holds references, so that ids stay unique

    def serialize(self, value: Any, attribute_names: tuple[str, ...] = ()) -> Any:
        """Serialize `value`. Of a module, only the attributes in `attribute_names` are included."""
        if isinstance(value, _CONSTANT_TYPES):
            return repr(value)
        if isinstance(value, tuple):
            return [self.serialize(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(item) for item in value if isinstance(item, _CONSTANT_TYPES))
        if isinstance(value, CodeType):
            constants = value.co_consts[bool(value.co_flags & inspect.CO_HAS_DOCSTRING) :]
            return [value.co_code.hex(), value.co_names, self.serialize(constants)]
        key = id(value), attribute_names if isinstance(value, ModuleType) else ()
        if key in self.visited:
            return "visited"
        self.visited[key] = value
        return self._serialize_object(value, attribute_names)

    def _serialize_object(self, value: Any, attribute_names: tuple[str, ...]) -> Any:
        match value:
            case list():
                return self.serialize(tuple(value))
            case Mapping():
                return self.serialize(tuple(value.items()))
            case partial():
                return self.serialize((value.func, value.args, value.keywords))
            case MethodType():
                return self.serialize((value.__func__, value.__self__))
            case property():
                return self.serialize(value.fget)
            case FunctionType() if self._is_user_module(value.__globals__):
                return self._serialize_function(value)
            case ModuleType() if self._is_user_module(vars(value)):
                return [self.serialize(vars(value).get(name), attribute_names) for name in attribute_names]
            case type() if self._is_user_module(vars(sys.modules.get(value.__module__, sys))):
                members = sorted(item for item in vars(value).items() if callable(item[1]) or item[0][:2] != "__")
                return self.serialize((value.__bases__, *members))
            case ModuleType() | type():
                return value.__name__
        if wrapped := getattr(value, "__wrapped__", None):  # a library's decorator, `classmethod` or `staticmethod`
            return self.serialize(wrapped)
        if inspect.isroutine(value) and hasattr(value, "__name__"):  # `isroutine` also accepts descriptors
            return value.__name__
        if hasattr(value, "tolist") and hasattr(value, "reshape"):
            return repr(value.tolist()) if len(value.reshape(-1)) <= _MAX_ARRAY_SIZE else "array"
        attributes = getattr(value, "__dict__", {}).items()
        settings = [item for item in attributes if item[0][0] != "_" and isinstance(item[1], _CONSTANT_TYPES | tuple)]
        return self.serialize((type(value), *settings))

    def _serialize_function(self, function: FunctionType) -> Any:
        names = _list_referenced_names(function.__code__)
        references = [function.__globals__[name] for name in names if name in function.__globals__]
        references += inspect.getclosurevars(function).nonlocals.values()
        return [
            self.serialize((function.__code__, function.__defaults__, function.__kwdefaults__)),
            [self.serialize(reference, names) for reference in references],
        ]

    def _is_user_module(self, namespace: Mapping[str, Any]) -> bool:
        package, file = namespace.get("__name__", "").partition(".")[0], namespace.get("__file__")
        if package == "poseadapter" or package in sys.stdlib_module_names:
            return False
        return package in (self.package, "__main__") or _LIBRARY_DIRECTORY_NAMES.isdisjoint(Path(file or "").parts)


def _list_referenced_names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names in `code` and in its nested functions."""
    nested = [name for item in code.co_consts if isinstance(item, CodeType) for name in _list_referenced_names(item)]
    return tuple(dict.fromkeys([*code.co_names, *nested]))
