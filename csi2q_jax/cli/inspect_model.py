"""The output of `csi2q inspect` for a model or a source extractor."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from csi2q_jax.utils.paths import parse_path

_ORDER_DESCRIPTIONS = {
    "real_first": "the real and imaginary parts of the training CSI are in their true order",
    "imaginary_first": "the real and imaginary parts of the training CSI are exchanged",
    "unknown": "the order of real and imaginary parts in the training CSI is unknown",
}


def is_model(path: Path) -> bool:
    """Returns whether `path` is a model, or resembles one, as a workdir or a partial copy does."""
    # Captures are always local.
    if not isinstance(parse_path(path), Path):
        return True
    if path.is_dir():
        return any(any(path.glob(name)) for name in ("model.json", "weights", "*/model.json"))
    return path.suffix.lower() == ".zip" and path.is_file()


def format_model(path: Path) -> list[str]:
    """Returns the lines that describe the model at `path`. Its plugins need not be loaded."""
    from csi2q_jax.inference.serialization import read_model, translate_header_errors

    location = parse_path(path)
    header, _ = read_model(location)
    format_header = _format_fingerprinter if header["kind"] == "fingerprinter" else _format_source
    with translate_header_errors(location):
        return [str(location), *format_header(header)]


def _format_fingerprinter(header: dict[str, Any]) -> Iterator[str]:
    from csi2q_jax.inference.card import ModelCard
    from csi2q_jax.inference.conditions import format_conditions
    from csi2q_jax.inference.orientation import can_differ_in_order
    from csi2q_jax.reporting.expectations import format_expectations
    from csi2q_jax.reporting.labels import SCORE_LABELS, format_displayed_score

    card, about = header["card"], header["card"]["about"]
    yield f"  Format    Model, version {header['format_version']}"
    yield f"  Receiver  {card['receiver']}, {len(card['subcarriers'])} of 52 subcarriers measured"
    model_card = ModelCard(**card)
    if can_differ_in_order(model_card, model_card.receiver):
        yield f"  Order     {_ORDER_DESCRIPTIONS[model_card.component_order]}"
    for label, text in format_conditions(model_card.conditions).items():
        yield f"  {label:9} {text}"
    for branch in header["architecture"]["branches"]:
        if extractor := branch["extractor"]:
            yield f"  Network   {branch['front_end']['name']} -> {_format_component(extractor)}"
    yield f"  Scorer    {_format_component(header['scorer'])}"
    if data := about.get("data"):
        antennas = f"{data['antennas']} antenna{'s' * (data['antennas'] != 1)}"
        sizes = f"{data['frames']:,} frames in {data['captures']:,} captures, {antennas}"
        yield f"  Data      {sizes}" + ", simulated" * data["simulated"]
    if initial := about.get("initial_model"):
        frozen = ", ".join(initial["frozen"]) or "none"
        yield f"  Origin    fine-tuned from model {initial['sha256'][:12]}; frozen parts: {frozen}"
    addresses: dict[str, list[str]] = {device: [] for device in header["devices"]}
    for mac, device in card["macs"].items():
        addresses[device].append(mac)
    width = min(max(map(len, addresses)), 30)
    yield f"  Devices   {len(addresses):,}"
    for device, macs in addresses.items():
        yield f"    {device:{width}}  {', '.join(macs) or 'no MAC address'}"
    if changes := about.get("changes"):
        yield "  Changes since training"
        yield from (f"    {change}" for change in changes)
    if (scores := about.get("scores")) and scores["frames"]:
        yield "  Scores    of single test frames"
        for name, label in SCORE_LABELS.items():
            if scores.get(name) is not None:
                yield f"    {label:34}{format_displayed_score(scores, name):>8}"
        yield from (f"    {note}" for note in about.get("trust", []))
    else:
        yield "  Scores    none for these devices; `csi2q evaluate` measures them"
    yield from (f"  {line}" for line in format_expectations(about))
    if versions := about.get("versions"):
        yield "  Versions  " + ", ".join(f"{name} {number}" for name, number in versions.items())


def _format_source(header: dict[str, Any]) -> Iterator[str]:
    yield f"  Format    Source extractor, version {header['format_version']}"
    name, kwargs = header["extractor"]["name"], header["extractor"]["kwargs"]
    is_built_in = kwargs.keys() == {"channels"}
    setting = f"channels={kwargs['channels']}" if is_built_in else f"extractor_kwargs={kwargs}"
    yield f"  Network   model.extractor={name}, model.{setting}"
    yield f"  Data      IQ of {header['transmitters']:,} transmitters"
    yield f"  Score     {header['training_accuracy']:.1%} on its training frames"


def _format_component(component: dict[str, Any]) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in component["kwargs"].items())
    return f"{component['name']}({arguments})"
