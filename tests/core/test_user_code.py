"""Fingerprints of a user's functions and classes."""

import sys
from types import ModuleType

import pytest

from poseadapter.io.user_code import compute_code_fingerprint

HELPERS_SOURCE = "OFFSET = 7\nUNUSED = 8\n"
SOURCE = '''
import functools, math
import user_helpers

WEIGHTS = {"box": [1.5]}

def make_scaler(factor):
    return lambda value: factor * value

scale = make_scaler(3)

@functools.cache
def compute_power(value, exponent=2):
    return compute_power(value, exponent - 1) * value if exponent else 1

class Base:
    def __call__(self, value):
        return value + 4

class Penalty(Base):
    LIMIT = 5

    def __init__(self, margin):
        self.margin = margin

penalty = Penalty(6)

def compute_loss(values):
    """The loss."""
    return sum(WEIGHTS["box"][0] * scale(compute_power(x)) + penalty(x) + math.sin(user_helpers.OFFSET) for x in values)

def compute_other_loss(values):
    return 9
'''


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("1.5", "2.5", True),
        ("make_scaler(3)", "make_scaler(4)", True),
        ("exponent=2", "exponent=3", True),
        ("value + 4", "value - 4", True),
        ("LIMIT = 5", "LIMIT = 6", True),
        ("Penalty(6)", "Penalty(7)", True),
        ("OFFSET = 7", "OFFSET = 8", True),
        ("math.sin", "math.cos", True),
        ("UNUSED = 8", "UNUSED = 9", False),
        ("return 9", "return 10", False),
        ("The loss.", "The total loss.", False),
        ("import user_helpers", "# A comment.\n\nimport user_helpers", False),
    ],
)
def test_fingerprint_changes_only_with_referenced_code(monkeypatch, old, new, is_changed):
    def fingerprint_with_replacement(replacement):
        for name, source in ("user_helpers", HELPERS_SOURCE), ("user_losses", SOURCE):
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(source.replace(old, replacement), vars(module))
        return compute_code_fingerprint(module.compute_loss)

    assert (fingerprint_with_replacement(old) != fingerprint_with_replacement(new)) == is_changed


def test_class_with_a_descriptor_is_fingerprinted_by_its_settings():
    class Constant:
        def __init__(self, value):
            self.value = value

        def __get__(self, instance, owner):
            return self.value

    first, same, other = (type("Adapter", (), {"gain": Constant(value)}) for value in (1, 1, 2))
    assert compute_code_fingerprint(first) == compute_code_fingerprint(same) != compute_code_fingerprint(other)


@pytest.mark.parametrize(("directory", "is_library"), [("other/lib/site-packages", True), ("project", False)])
def test_library_of_another_environment_is_identified_by_name(directory, is_library):
    def compute_fingerprint(value):
        namespace = {"__name__": "helpers", "__file__": f"/{directory}/helpers.py"}
        exec(f"def get_gain(): return {value}", namespace)
        get_gain = namespace["get_gain"]
        return compute_code_fingerprint(lambda: get_gain())

    assert (compute_fingerprint(1) == compute_fingerprint(2)) == is_library
