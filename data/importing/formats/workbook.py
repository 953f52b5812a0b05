"""Spreadsheets. A sheet is then read like the CSV file that it could be saved as."""

import csv
import io
import zipfile
from collections.abc import Iterator

import python_calamine

from ....common.errors import UserError
from ....common.limits import check_expansion
from . import streams
from .rows import File, Format, listed


def lines(file: File) -> Iterator[str]:
    with streams.seekable(file.path) as stream:
        for member in zipfile.ZipFile(stream).infolist():
            check_expansion(file.path, member.compress_size, member.file_size)
        stream.seek(0)
        book = python_calamine.CalamineWorkbook.from_filelike(stream)
        names = [name for name in book.sheet_names if file.rows in (name, "")]
        filled = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    if len(filled) != 1 and (filled or file.rows):
        raise UserError(f"{file.path} has the sheets {listed(book.sheet_names)}. Choose by --rows.")
    for row in filled[0].iter_rows() if filled else ():
        # Every number is a float, and a spreadsheet keeps 15 of its digits.
        cells = [f"{cell:.15G}" if type(cell) is float else cell for cell in row]
        csv.writer(line := io.StringIO()).writerow(cells)
        yield line.getvalue()


FORMAT = Format(suffixes=(".xlsx", ".xlsm", ".ods"), lines=lines)
