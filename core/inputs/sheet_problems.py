"""Problems in a sheet saved as text, one a row."""

import re

from qedflow.core.errors import InputError
from qedflow.core.inputs.entries import ID_KEYS, STATEMENT_KEYS, Entry, Faults, check_count
from qedflow.core.inputs.sheets import SheetRow, find_header, sheet_rows

_COLUMNS = (*STATEMENT_KEYS, *ID_KEYS)
_NUMBER = re.compile(r"[\d.]+")
# What a spreadsheet saves for a cell that began with =, + or -.
_FORMULA_ERROR = re.compile(r"#[A-Z/0]{3,12}[!?]|#N/A|Err:\d{3}")


def looks_like_sheet(text: str) -> bool:
    """Excel names its tab-separated forms .txt."""
    header = find_header(text, _COLUMNS)
    return header is not None and header.separator == "\t"


def sheet_entries(text: str, where: str, faults: Faults) -> list[Entry]:
    header = find_header(text, _COLUMNS) or find_header(text, STATEMENT_KEYS, least=1)
    if header is None:
        raise InputError(
            f"{where} has no header that names the statements. Start it with a row like id,latex."
        )
    entries = []
    for count, row in enumerate(sheet_rows(text, where, _COLUMNS, header), 1):
        check_count(count, where)
        if entry := _entry(row, faults):
            entries.append(entry)
    return entries


def _entry(row: SheetRow, faults: Faults) -> Entry | None:
    ids = [row.cells[key].strip() for key in ID_KEYS if key in row.cells]
    columns = [key for key in STATEMENT_KEYS if key in row.cells]
    if len(columns) > 1 and _NUMBER.fullmatch(number := row.cells.get("problem", "").strip()):
        columns.remove("problem")
        ids.append(number)
    if not columns:
        fault, fix = "no statement was found", 'Put it in a column headed "latex"'
    elif _FORMULA_ERROR.fullmatch(latex := row.cells[columns[0]].strip()):
        fault, fix = f"the statement is the formula error {latex}", "Format the cell as text and retype it"
    elif row.overhangs and any(list(row.cells.values())[list(row.cells).index(columns[0]) + 1 :]):
        fault = "it has more cells than the header, so the statement may be cut at a separator"
        fix = "Put double quotes around the statement, and give every row the header's length"
    else:
        unread = [key for key in columns[1:] if row.cells[key].strip() not in ("", latex)]
        if unread and columns[0] != "latex":
            faults.warn_of_unread(row.place, columns[0], unread[0])
        return Entry(row.place, next(iter(ids), None), latex)
    faults.report(f"{row.place}: {fault}", fix=fix, repair="It is left out")
    return None
