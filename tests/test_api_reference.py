"""docs/api.md is current, and its functions have complete docstrings."""

import ast

import pytest

from docs.generate_api_reference import (
    OUTPUT_PATH,
    PUBLIC_NAMES,
    collect_entries,
    generate_reference,
)

ENTRIES = {entry.name: entry for module in PUBLIC_NAMES for entry in collect_entries(module)}


def list_documented_names(entry, kind):
    return [item.arg_name.lstrip("*") for item in entry.docstring.params if item.args[0] == kind]


def has_return_value(entry):
    is_function = isinstance(entry.definition, ast.FunctionDef) and not entry.is_property
    return is_function and ast.unparse(entry.function.returns) != "None"


def test_page_is_current():
    is_current = OUTPUT_PATH.read_text("utf-8") == generate_reference()
    assert is_current, "docs/api.md is outdated. Run python docs/generate_api_reference.py."


def test_every_entry_has_a_summary():
    assert [name for name, x in ENTRIES.items() if not x.docstring.short_description] == []


def test_every_parameter_is_documented_in_order():
    documented = {name: list_documented_names(entry, "param") for name, entry in ENTRIES.items()}
    assert documented == {name: list(entry.parameters) for name, entry in ENTRIES.items()}


def test_every_return_value_is_documented():
    functions = {name: entry for name, entry in ENTRIES.items() if has_return_value(entry)}
    assert [name for name, entry in functions.items() if not entry.docstring.many_returns] == []


@pytest.mark.parametrize(
    "name",
    [
        "calibrate",
        "register_scorer",
        "Scorer.compute_scores",
        "Scorer.compute_claim_scores",
        "FrontEnd.apply",
        "Augmentation.apply",
        "Batch",
        "Outputs",
    ],
)
def test_calibration_and_the_extension_interfaces_are_listed(name):
    assert f"### `{name}`" in OUTPUT_PATH.read_text("utf-8")
