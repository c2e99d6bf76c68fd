"""Reading the CSV file that maps MAC addresses to device names."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

from csi2q_jax.datasets.checks.names import find_name_conflicts
from csi2q_jax.datasets.checks.problems import require_no_errors
from csi2q_jax.errors import InputError
from csi2q_jax.utils.mac_addresses import MAC_PATTERN, normalize_mac

MAX_BYTES = 32 * 2**20
_MAC_HEADINGS = ("mac", "mac address", "mac_address", "address", "bssid")
_NAME_HEADINGS = ("name", "device", "device name", "device_name", "label", "hostname")
# A mistyped address must not be skipped as a title.
_MALFORMED_MAC = re.compile(r"(\w{1,3}[:-]){4,}\w*|(\w{3,5}\.){2}\w{3,5}|[0-9a-fA-F]{10,14}")
_REMEDY = "Give each MAC a name, and head the columns 'mac' and 'name'."


def read_mac_names(path: str | os.PathLike[str]) -> dict[str, str]:
    """Reads a table of MAC addresses and device names.

    Each row holds an address and a name, in either order. With more columns, headings must identify
    these two. Rows above the first address are a title or headings.

    Args:
        path: A UTF-8 CSV file.

    Returns:
        Device names by address, in lower case with colons. Several addresses may share a name.

    Raises:
        InputError: A row is ambiguous, an address has two names, or two names differ only in
            letter case, spacing or Unicode form.
    """
    names: dict[str, str] = {}
    sources: dict[str, str] = {}
    mac_column = name_column = None
    for line, cells in enumerate(_read_rows(Path(path)), 1):
        if not any(MAC_PATTERN.fullmatch(cell) or _MALFORMED_MAC.fullmatch(cell) for cell in cells):
            if not names and any(cells):
                mac_column = _find_column(cells, _MAC_HEADINGS, mac_column)
                name_column = _find_column(cells, _NAME_HEADINGS, name_column)
            if not names or not any(cells) or cells[0].startswith(("#", "```")):
                continue
        mac, name = _parse_entry(cells, mac_column, name_column, f"{path}, line {line}")
        sources.setdefault(name, f"{path}, line {line}")
        if names.setdefault(mac, name) != name:
            raise InputError(
                f"{path}, line {line}: {mac} is named both {names[mac]} and {name}. Keep one."
            )
    if not names:
        raise InputError(f"{path}: holds no MAC address. Write a 'mac,name' row for each device.")
    require_no_errors(find_name_conflicts(sources))
    return names


def _find_column(cells: Sequence[str], headings: Sequence[str], default: int | None) -> int | None:
    lowered = [cell.lower() for cell in cells]
    return next((lowered.index(heading) for heading in headings if heading in lowered), default)


def _parse_entry(
    cells: Sequence[str], mac_column: int | None, name_column: int | None, location: str
) -> tuple[str, str]:
    def get_cells(column: int | None) -> Sequence[str]:
        return cells if column is None else cells[column : column + 1]

    macs = [cell for cell in get_cells(mac_column) if MAC_PATTERN.fullmatch(cell)]
    if not macs:
        raise InputError(f"{location}: no MAC address. Write it as 00:11:22:aa:bb:cc.")
    if len(set(macs)) > 1:
        raise InputError(f"{location}: either {macs[0]} or {macs[1]} could be the MAC. {_REMEDY}")
    others = [cell for cell in get_cells(name_column) if cell and cell != macs[0]]
    if len(others) != 1:
        found = len(others)
        raise InputError(
            f"{location}: expected one name beside {macs[0]}, found {found}. {_REMEDY}"
        )
    return normalize_mac(macs[0]), others[0]


def _read_rows(path: Path) -> list[list[str]]:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path of the MAC names.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is over 32 MB, too large for a list of MACs. Check the path.")
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
        first = next((line for line in lines if MAC_PATTERN.search(line)), "")
        # The delimiter is the one adjacent to the first MAC address.
        match = re.search(r'([,;\t|])[ "]*\0|\0[ "]*([,;\t|])', MAC_PATTERN.sub("\0", first))
        delimiter = (match[1] or match[2]) if match else ","
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        # Spreadsheets and fixed-width exports leave no-break spaces and NULs.
        return [[re.sub(r"[\s\0]", " ", cell).strip() for cell in row] for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: is not UTF-8 CSV ({error}). Save it as 'CSV UTF-8'.") from None
