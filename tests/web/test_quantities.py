import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import streamer.web
from tests.support.requirements import skip_unless

MODULE_URI = Path(streamer.web.__file__).with_name("static").joinpath("quantities.js").as_uri()


def map_values(function_js, values, units="mm"):
    skip_unless(shutil.which("node"), "node must be on PATH")
    script = f"""
        import {{ formatLengthMm, parseLengthMm, roundScaleLengthMm, setUnits }} from {json.dumps(MODULE_URI)};
        setUnits({json.dumps(units)});
        console.log(JSON.stringify({json.dumps(values)}.map({function_js})));
    """
    output = subprocess.run(["node", "--input-type=module"], input=script, text=True, capture_output=True, check=True)
    return json.loads(output.stdout)


def parse_lengths_mm(texts, units="mm"):
    values = map_values("(text) => String(parseLengthMm(text))", texts, units)
    return [{"null": None, "NaN": "invalid"}[value] if value.isalpha() else float(value) for value in values]


def test_number_without_a_unit_is_in_the_units_of_the_page():
    assert parse_lengths_mm(["0,5", "0.5 mm"], "in") == [12.7, 0.5]


def test_thousands_separator_in_micrometres_is_not_read_as_a_decimal_mark():
    texts = ["1,500 µm", "1.500 um", "1500 µm", "62,5 µm", "1,500 mm"]
    assert parse_lengths_mm(texts) == ["invalid", "invalid", 1.5, 0.0625, 1.5]


@pytest.mark.parametrize(("units", "expected_units"), [("mm", {"mm", "m", "km"}), ("in", {"in", "ft", "mi"})])
def test_scale_bar_has_a_round_label_that_states_its_length(units, expected_units):
    max_lengths_mm = np.geomspace(0.1, 1e8, 300).tolist()
    lengths_mm = map_values("(lengthMm) => roundScaleLengthMm(lengthMm)", max_lengths_mm, units)
    labels = map_values("(lengthMm) => formatLengthMm(lengthMm)", lengths_mm, units)
    assert all(0.2 < length_mm / max_mm <= 1 for length_mm, max_mm in zip(lengths_mm, max_lengths_mm, strict=True))
    assert {label.split()[0].strip("0.,") for label in labels} == {"1", "2", "5"}
    assert {label.split()[1] for label in labels} == expected_units
    assert parse_lengths_mm([label.replace(",", "") for label in labels]) == pytest.approx(lengths_mm)


def test_lengths_accept_decimal_commas_fractions_and_units():
    expected = {
        **dict.fromkeys(("0,3", ".3", " 0.3 MM ", "0,3mm.", "300 µm", "0.03cm", "\uff10\uff0e\uff13"), 0.3),
        "1/64 in": 0.396875,
        '0.012"': 0.3048,
        "12 mils": 0.3048,
        "1½ in": 38.1,
        "1 1/2 in": 38.1,
        "  ": None,
        **dict.fromkeys(
            ("-1", "1e3", "0x10", "1,2,3", "1.2,3", "0 3", "3 px", "1/0 in", "1/16", "mm", "1 constructor"), "invalid"
        ),
    }
    assert dict(zip(expected, parse_lengths_mm(list(expected)), strict=True)) == expected


def test_formatted_lengths_parse_to_their_values():
    rng, units = np.random.default_rng(0), {"": 1, "mm": 1, "cm": 10, "m": 1000, "in": 25.4}
    cases = [(round(rng.lognormal(0, 2), 3), rng.choice(list(units)), rng.choice([".", ","])) for _ in range(200)]
    texts = [f"{value} {unit}".replace(".", separator) for value, unit, separator in cases]
    assert parse_lengths_mm(texts) == pytest.approx([value * units[unit] for value, unit, _ in cases])
