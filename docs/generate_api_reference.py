"""Generates docs/api.md from signatures and Google-style docstrings.

Run `python docs/generate_api_reference.py` after changing a public signature or docstring.
"""

import ast
import dataclasses
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import docstring_parser.google

import csi2q_jax

OUTPUT_PATH = Path(__file__).with_name("api.md")

# Each module's documented names, in page order.
PUBLIC_NAMES: dict[str, Sequence[str]] = {
    "csi2q_jax": sorted(csi2q_jax.__all__, key=str.lower),
    "csi2q_jax.captures": ["iter_capture", "StreamDecoder"],
    "csi2q_jax.config.simulator": ["Scenario"],
    "csi2q_jax.datasets.iq_folder": ["estimate_csi_frames", "load_iq_folder"],
    "csi2q_jax.datasets.published": ["export_task", "load_dataset"],
    "csi2q_jax.datasets.simulated": ["simulated_csi", "simulated_hardware", "simulated_iq"],
    "csi2q_jax.evaluation.sensitivity": ["labelled_csi", "loss", "sensitivity", "transform_params"],
    "csi2q_jax.inference.scoring": ["decide_frames"],
    "csi2q_jax.models.network": ["forward"],
    "csi2q_jax.phy.channel": ["draw_responses"],
    "csi2q_jax.phy.estimator": ["estimate_fingerprint", "EstimatorParams"],
    "csi2q_jax.phy.simulator": ["apply_receiver_filter", "receive", "ReceiverFilter"],
    "csi2q_jax.phy.transmitter": ["Distortion", "transmit"],
    "csi2q_jax.reporting.sweep_report": ["SweepRun"],
    "csi2q_jax.sweep": ["Sweep"],
    "csi2q_jax.training.data": ["load_task"],
    "csi2q_jax.training.settings": ["default_config"],
    "csi2q_jax.watching.sources": ["listen"],
}

_INTRODUCTION = """\
# API reference

`python docs/generate_api_reference.py` generates this page from the docstrings. An array type
shows its dtype and its axes, as in `Complex[frames, antennas, 52]`. `*batch` stands for any number
of axes."""
_MAX_SIGNATURE_WIDTH = 100
_SECTION_HEADINGS = {f"{section.title}:" for section in docstring_parser.google.DEFAULT_SECTIONS}
_JAXTYPING_ANNOTATION = re.compile(r"\b(\w+)\[[\w.| ]+, '([^']*)'\]")
_DOCTEST_BLOCK = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A documented function, class, method or property.

    Attributes:
        name: Name within the public module, such as `Fingerprinter.load`.
        definition: Syntax tree of the definition, which keeps annotations as they are written.
        is_member: Whether the definition is in a class body.
    """

    name: str
    definition: ast.FunctionDef | ast.ClassDef
    is_member: bool = False

    @property
    def docstring(self) -> docstring_parser.Docstring:
        """The parsed docstring. A class's includes the sections of its `__init__`."""
        docstring = _parse_docstring(self.definition)
        if self.function and self.function is not self.definition:
            docstring.meta += _parse_docstring(self.function).meta
        return docstring

    @property
    def function(self) -> ast.FunctionDef | None:
        """The function that a call runs: for a class, its explicit `__init__`, if any."""
        if isinstance(self.definition, ast.FunctionDef):
            return self.definition
        return next((m for m in _list_methods(self.definition) if m.name == "__init__"), None)

    @property
    def decorators(self) -> set[str]:
        """The decorators' unqualified names."""
        return {ast.unparse(node).rpartition(".")[2] for node in self.definition.decorator_list}

    @property
    def is_property(self) -> bool:
        """Whether the entry is read as an attribute."""
        return bool(self.decorators & {"property", "cached_property"})

    @property
    def parameters(self) -> dict[str, str]:
        """Each parameter's declaration by name, without `self` or `cls`."""
        if self.function is None:
            return {}
        arguments = self.function.args
        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        declared = [
            *(("", *pair) for pair in zip(positional, defaults, strict=True)),
            ("*", arguments.vararg, None),
            *(
                ("", *pair)
                for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            ),
            ("**", arguments.kwarg, None),
        ]
        return {
            argument.arg: _format_declaration(prefix + argument.arg, argument.annotation, default)
            for prefix, argument, default in declared
            if argument and argument.arg not in ("self", "cls")
        }


def collect_entries(module_name: str) -> Iterator[Entry]:
    """Yields the documented entries of a module, each class followed by its public methods.

    Args:
        module_name: A key of `PUBLIC_NAMES`.
    """
    for name in PUBLIC_NAMES[module_name]:
        target = pkgutil.resolve_name(f"{module_name}:{name}")
        definition = _parse_definition(target)
        yield Entry(name, definition)
        if isinstance(definition, ast.ClassDef):
            # Of several overloads, the last definition is the implementation.
            methods = {method.name: method for method in _list_methods(definition)}
            methods |= {x.name: x for x in _list_inherited_methods(target) if x.name not in methods}
            for method_name, method in methods.items():
                if not method_name.startswith("_"):
                    yield Entry(f"{name}.{method_name}", method, is_member=True)


def generate_reference() -> str:
    """Returns the Markdown text of the API reference."""
    entries = {module_name: list(collect_entries(module_name)) for module_name in PUBLIC_NAMES}
    index_rows = ["| Module | Names |", "| --- | --- |"]
    for module_name, names in PUBLIC_NAMES.items():
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        index_rows.append(f"| `{module_name}` | {links} |")
    blocks = [_INTRODUCTION, "\n".join(index_rows)]
    for module_name, module_entries in entries.items():
        blocks.append(f"## `{module_name}`")
        blocks += [block for entry in module_entries for block in _format_entry(entry) if block]
    return "\n\n".join(blocks) + "\n"


def _parse_definition(target: Any) -> ast.FunctionDef | ast.ClassDef:
    # Source text, because annotations may name types that are imported only for type checking.
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(target)))).body
    assert isinstance(definition, ast.FunctionDef | ast.ClassDef)
    return definition


def _parse_docstring(definition: ast.FunctionDef | ast.ClassDef) -> docstring_parser.Docstring:
    # The parser discards unindented text that follows a section, so sections are moved to the end.
    blocks = re.split(r"\n\n(?=\S)", ast.get_docstring(definition) or "")
    blocks.sort(key=lambda block: block.partition("\n")[0] in _SECTION_HEADINGS)
    return docstring_parser.parse("\n\n".join(blocks), docstring_parser.DocstringStyle.GOOGLE)


def _list_methods(definition: ast.ClassDef) -> list[ast.FunctionDef]:
    return [node for node in definition.body if isinstance(node, ast.FunctionDef)]


def _list_inherited_methods(target: type) -> Iterator[ast.FunctionDef]:
    """Yields the methods of this package's base classes that have no entry of their own."""
    for base in target.__mro__[1:]:
        is_documented = any(base.__name__ in names for names in PUBLIC_NAMES.values())
        if base.__module__.startswith("csi2q_jax.") and not is_documented:
            definition = _parse_definition(base)
            assert isinstance(definition, ast.ClassDef)
            yield from _list_methods(definition)


def _format_annotation(annotation: ast.expr) -> str:
    """Shortens `Float[Array, "batch width"]` to `Float[batch, width]`."""
    return _JAXTYPING_ANNOTATION.sub(
        lambda match: f"{match[1]}[{', '.join(match[2].split()) or '()'}]", ast.unparse(annotation)
    )


def _format_declaration(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    annotated = f"{name}: {_format_annotation(annotation)}" if annotation else name
    return f"{annotated} = {ast.unparse(default)}" if default else annotated


def _format_field(node: ast.AnnAssign) -> str:
    """Replaces a `dataclasses.field` call with its default, or `...` for a default factory."""
    default = node.value
    if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
        keywords = {keyword.arg: keyword.value for keyword in default.keywords}
        default = ast.Constant(...) if "default_factory" in keywords else keywords.get("default")
    return _format_declaration(ast.unparse(node.target), node.annotation, default)


def _format_signature(entry: Entry) -> str:
    definition, function = entry.definition, entry.function
    if function is None:
        assert isinstance(definition, ast.ClassDef)
        bases = ", ".join(map(ast.unparse, definition.bases))
        fields = [
            _format_field(node)
            for node in definition.body
            if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_")
        ]
        header = f"class {entry.name}" + (f"({bases})" if bases else "")
        return "\n    ".join([f"{header}:", *fields]) if fields else header
    if entry.is_property:
        return _format_declaration(entry.name, function.returns, None)
    declarations = list(entry.parameters.values())
    if function.args.kwonlyargs and not function.args.vararg:
        declarations.insert(list(entry.parameters).index(function.args.kwonlyargs[0].arg), "*")
    returns = function.returns if function is definition else None
    suffix = f" -> {_format_annotation(returns)}" if returns else ""
    signature = f"{entry.name}({', '.join(declarations)}){suffix}"
    if len(signature) <= _MAX_SIGNATURE_WIDTH:
        return signature
    return "\n".join([f"{entry.name}(", *(f"    {text}," for text in declarations), f"){suffix}"])


def _format_text(text: str | None) -> str:
    return _DOCTEST_BLOCK.sub(r"```pycon\n\g<0>\n```", text or "").strip()


def _join_lines(text: str | None) -> str:
    return " ".join((text or "").split())


def _format_table(heading: str, rows: Sequence[tuple[str | None, str | None]]) -> str:
    lines = [f"| `{name}` | {_join_lines(text).replace('|', r'\|')} |" for name, text in rows]
    return "\n".join([f"| {heading} | Description |", "| --- | --- |", *lines]) if rows else ""


def _format_entry(entry: Entry) -> Iterator[str]:
    docstring = entry.docstring
    yield f"{'####' if entry.is_member else '###'} `{entry.name}`"
    yield f"```python\n{_format_signature(entry)}\n```"
    yield _format_text(docstring.description)
    for heading, kind in (("Argument", "param"), ("Attribute", "attribute")):
        items = [item for item in docstring.params if item.args[0] == kind]
        yield _format_table(heading, [(item.arg_name, item.description) for item in items])
    for returns in docstring.many_returns:
        # The parser takes any text before a colon for a type, so that text is put back.
        text = ": ".join(filter(None, [returns.type_name, returns.description]))
        yield f"**{'Yields' if returns.is_generator else 'Returns'}:** {_join_lines(text)}"
    for error in docstring.raises:
        yield f"**Raises `{error.type_name}`:** {_join_lines(error.description)}"
    for example in docstring.examples:
        yield _format_text(example.description)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8")
