"""Cell parsers: the accepted formats, and equal results on every supported Python version."""

import hashlib
import sys
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from runtime.encoders import values
from runtime.encoders.labels import LabelParser


def test_split_words_and_to_term_match_unicode_15():
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    digest = hashlib.sha256()
    for start in range(0, len(characters), 100_000):
        text = "|".join(characters[start : start + 100_000])
        digest.update("\n".join([values.to_term(text), *values.split_words(text)]).encode())
    assert digest.hexdigest()[:16] == "90563b913fc3aa2b"  # computed with Python 3.12


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-12-31T24:00", "2025-01-01T00:00"),
        ("20241231T240000+0100", "2024-12-31T23:00"),
        ("2024-03-25T10:30.5", "2024-03-25T10:30:00.5"),
        ("2024-03-25 10:30:15:120", "2024-03-25T10:30:15.12"),
    ],
)
def test_parse_date_parses_version_dependent_iso_forms(cell, expected):
    assert values.parse_date(cell) == values.parse_date(datetime.fromisoformat(expected))


@pytest.mark.parametrize("cell", ["2024-12-31T24:01", "9999-12-31T24:00"])
def test_parse_date_rejects_times_after_the_end_of_the_day(cell):
    with pytest.raises(ValueError, match="is not a date"):
        values.parse_date(cell)


@pytest.mark.parametrize(
    ("cell", "value_format", "expected"),
    [
        (" 1.5 ", "", 1.5),
        ("1,5", "", 1.5),
        ("0,125", "", 0.125),
        ("1.234,5", "", 1234.5),
        ("1,234.5", "", 1234.5),
        ("1 234,5", "comma", 1234.5),
        ("1.234", "comma", 1234),
        ("1,234", "comma", 1.234),
        ("1,234", "point", 1234),
        ("1.5", "bare-comma", 1.5),
        ("₹48.37", "", 48.37),
        ("12,50 zł", "", 12.5),
        ("USD 3", "", 3),
        ("($1,200.00)", "", -1200),
        ("1.339,30-", "", -1339.3),
        ("1.339,-", "", 1339),
        ("CHF 12.-", "", 12),
        ("CHF 1'250.\u2013", "point", 1250),
        ("12,-- €", "comma", 12),
        ("\u20133.5", "", -3.5),
        ("\u200f\u200e-12\u00a0₪", "", -12),
        ("12.5 %", "", 0.125),
        (" $-   ", "", 0),
        ("- €", "comma", 0),
        ("\u2212", "", np.nan),
        ("N/A", "", np.nan),
        (pd.NA, "", np.nan),
    ],
)
def test_parse_number_reads_formatted_numbers(cell, value_format, expected):
    np.testing.assert_equal(values.parse_number(cell, value_format), expected)


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-25T01:00:00+01:00",
        "2024/03/25",
        "25.03.2024",
        "2024. 03. 25.",
        "25.3.2024 0.00.00",
        "3/25/24",
        "25/03/2024 12:00 AM",
        "25/03/2024 12:00:00 a.\u00a0m.",
        "25 Mar 2024",
        "25mar2024",
        "25MAR24:00:00:00",
        "2024年3月25日 0:00",
        "3/24/2024, 8:00:00\u202fPM EDT",
        "2024-03-25 01:00:00 CET",
        "2024-03-25 12 a.m.",
        "Mon, 25 Mar 2024 00:00:00 GMT",
        "Mon Mar 25 02:00:00 +0200 2024",
        "24/Mar/2024:17:00:00 -0700",
        "1711324800",
        1711324800000,
        20240325.0,
        "Monday, March 25th, 2024",
        date(2024, 3, 25),
        datetime(2024, 3, 25),
        np.datetime64("2024-03-25"),
    ],
)
def test_parse_date_reads_common_formats(cell):
    assert values.parse_date(cell) == (date(2024, 3, 25) - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("start", "frequency", "count", "date_format", "expected"),
    [
        ("2023-01-01", "D", 400, "%y/%m/%d", "ymd"),
        ("2009-01-01", "7D", 150, "%y.%m.%d", "ymd"),
        ("1998-01-01", "MS", 40, "%y-%m-%d", "ymd"),
        ("2023-01-01", "MS", 20, "%y/%m/%d", "ambiguous"),
        ("2024-03-01", "D", 20, "%y/%m/%d", "ambiguous"),
        ("2028-01-01", "D", 400, "%y/%m/%d", "ymd"),
        ("2001-01-01", "MS", 300, "%d.%m.%y", ""),
        ("2024-03-14", "D", 7, "%d/%m/%y", "dmy"),
        ("2001-01-01", "D", 11000, "%d/%m/%y", "dmy"),
        ("2001-01-31", "ME", 300, "%d/%m/%y", "dmy"),
        ("2020-01-15", "12MS", 5, "15/%m/%y", "dmy"),
        ("2001-01-01", "D", 400, "%m/%d/%y", "mdy"),
    ],
)
def test_detect_date_format_orders_two_digit_fields(start, frequency, count, date_format, expected):
    cells = list(pd.date_range(start, periods=count, freq=frequency).strftime(date_format))
    assert values.detect_date_format(cells) == expected


@pytest.mark.parametrize(
    ("start", "frequency", "count", "date_format"),
    [
        ("2023-01-01", "MS", 20, "%y.%m.%d"),
        ("2024-03-01", "D", 20, "%y.%m.%d"),
        ("2001-01-01", "MS", 340, "%d.%m.%y"),
        ("2001-01-01", "MS", 340, "%m/%d/%y"),
        ("2001-01-01", "ME", 340, "%d/%m/%y"),
    ],
)
def test_parse_date_rejects_column_with_ambiguous_year(start, frequency, count, date_format):
    cells = list(pd.date_range(start, periods=count, freq=frequency).strftime(date_format))
    with pytest.raises(values.AmbiguousDateError):
        values.parse_date(cells[3], values.detect_date_format(cells))


def test_parse_date_reads_the_year_first_only_in_a_cell_that_may_have_it_first():
    for cell in ("24/03/25", "25/03/2024", "25-Mar-24"):
        assert values.parse_date(cell, "ymd") == values.parse_date("2024-03-25")
    with pytest.raises(values.AmbiguousDateError):
        values.parse_date("01/02/2024", "ymd")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("50,000", "50000"),
        ("-1\xa0250,00", "-1250"),
        ("1,250,000.00", "1250000"),
        ("50,0", "50"),
        ("12,34", "12,34"),
        ("1,250.5", "1,250.5"),
        ("10.100.100.100", "10.100.100.100"),
        ("912 345 678", "912 345 678"),
    ],
)
def test_normalize_id_removes_only_the_formatting_of_an_integer(text, expected):
    assert values.normalize_id(text) == expected


def test_label_with_zero_decimals_matches_its_integer_class():
    parser = LabelParser([1, 2], False, {})
    assert [parser.parse_cell(cell) for cell in ("2.000000", "1,00")] == [[1], [0]]


def test_parsers_reject_ambiguous_cells_without_value_format():
    with pytest.raises(values.AmbiguousValueError):
        values.parse_number("1,234")
    with pytest.raises(values.AmbiguousValueError):
        values.parse_number("1.234", values.detect_number_format(["1,5", "20"]))
    with pytest.raises(values.AmbiguousValueError):
        values.parse_date("01/02/2024")
    with pytest.raises(values.AmbiguousValueError, match="year"):
        values.parse_date("24/03/05")
    assert values.parse_date("24/03/05", "dmy") == values.parse_date("24.03.05")
    assert values.parse_date("01/02/2024", "dmy") - values.parse_date("01/02/2024", "mdy") == 30
    with pytest.raises(ValueError, match="not a number"):
        values.parse_number("3 17")


@pytest.mark.parametrize(
    "cell", [[3, 17], "[3, 17]", "[3 17]", "3|17", "3, 17", "['3', '17']", "{3,17}"]
)
def test_split_list_reads_common_formats(cell):
    assert [values.to_term(item) for item in values.split_list(cell)] == ["3", "17"]


@pytest.mark.parametrize(
    "cell",
    [
        """{Women's,"hip hop",x}""",
        "[Women's, hip hop, x]",
        """["Women's", 'hip hop', 'x']""",
        """["Women's" 'hip hop'\n 'x']""",
        "WrappedArray(Women's, hip hop, x)",
        """c("Women's", "hip hop", "x")""",
    ],
)
def test_split_list_keeps_apostrophes_and_spaces_within_items(cell):
    assert [values.to_term(item) for item in values.split_list(cell)] == ["women's", "hip hop", "x"]


@pytest.mark.parametrize(
    ("parser", "cell", "value_format"),
    [
        (values.parse_number, "1,5", "point"),
        (values.parse_number, "1.5", "comma"),
        (values.parse_number, "1,234.5", "bare-comma"),
        (values.parse_date, "25/03/2024", "mdy"),
        (values.parse_date, "03/25/2024", "dmy"),
    ],
)
def test_parsers_reject_cell_that_contradicts_value_format(parser, cell, value_format):
    with pytest.raises(values.FormatMismatchError):
        parser(cell, value_format)


def test_split_words_and_extract_ngrams_handle_non_ascii_scripts():
    assert values.split_words("Straße, ＣＩＴＹ! हिन्दी नाटक") == [
        "strasse",
        "city",
        "हिन्दी",
        "नाटक",
    ]
    assert "政府" in values.extract_ngrams("市政府", subwords=False)


@pytest.mark.parametrize(
    "cell",
    [
        timedelta(hours=26, minutes=30),
        np.timedelta64(1590, "m"),
        "1 days 02:30:00",
        "1 day, 2:30:00",
        "26:30",
        "1590:00.0",
        "P1DT2H30M",
        "26 hours 30 min",
        "26h30m0s",
        "1d 2h 30m",
    ],
)
def test_parse_duration_returns_seconds(cell):
    assert values.parse_duration(cell) == 95_400


@pytest.mark.parametrize("cell", [90, "90", "P", "3:75"])
def test_parse_duration_rejects_values_without_a_unit(cell):
    with pytest.raises(ValueError, match="not a duration"):
        values.parse_duration(cell)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("12:05 AM", 300), ("2:05 p.m.", 50_700), ("-1h30m", -5400), ("-1 days +23:00:00", -3600)],
)
def test_parse_duration_applies_meridiem_and_sign(cell, expected):
    assert values.parse_duration(cell) == expected
