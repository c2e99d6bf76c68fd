"""The verdicts of a `Watcher` as JSON values, so that alerts and counts survive a restart."""

import json
from typing import Any, get_type_hints

from csi2q_jax.errors import InputError
from csi2q_jax.watching.address import Address
from csi2q_jax.watching.assessment import Assessment
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, SourceEvidence, Verdict
from csi2q_jax.watching.watcher import Watcher

_VERSION = 1


def export_state(watcher: Watcher) -> dict[str, Any]:
    """Collects the state of the enrolled addresses. Their windows of frames are not included.

    Args:
        watcher: The watcher.

    Returns:
        JSON values.
    """
    addresses = {
        mac: {"verdict": verdict.to_json(), "assessment": address.assessment._asdict()}
        for mac, address in watcher.addresses.items()
        if (verdict := address.build_verdict())
    }
    return {"version": _VERSION, "addresses": addresses}


def restore_state(watcher: Watcher, state: dict[str, Any]) -> None:
    """Continues from an earlier run. An address that now belongs to another device starts anew.

    Args:
        watcher: A watcher with all its sources, which has not received a frame.
        state: The result of `export_state`.

    Raises:
        InputError: `state` is corrupt, or from a later release. `watcher` is then unchanged.
    """
    try:
        if state["version"] != _VERSION:
            version = json.dumps(state["version"])
            raise InputError(f"its version is {version}, and this release reads {_VERSION}")
        addresses = [_parse_address(**fields) for fields in state["addresses"].values()]
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"its verdicts are corrupt ({error!r})") from None
    watcher.addresses |= {x.mac: x for x in addresses if watcher.macs.get(x.mac) == x.device}


def _parse_address(verdict: dict[str, Any], assessment: dict[str, Any]) -> Address:
    sources = tuple(SourceEvidence(**x) for x in verdict["sources"])
    reported = Verdict(**verdict)._replace(sources=sources)
    reported.to_json()  # This raises TypeError for a value that is no number.
    if reported.verdict not in (GENUINE, IMPOSTOR, "unknown"):
        raise ValueError(reported.verdict)
    converters = get_type_hints(Assessment)
    restored = Assessment(
        **{name: convert(assessment[name]) for name, convert in converters.items()}
    )
    return Address(str(reported.mac), reported.device, int(reported.frames), restored, reported)
