from pathlib import Path

import pytest

from streamer.config import Config, GradeConfig, SurveyConfig, load_config, read_secret, resolve_survey
from streamer.errors import ConfigError
from streamer.sources.discovery import create_named_sources

EXAMPLE_PATHS = sorted((Path(__file__).parents[1] / "configs").glob("*.toml"))
SCALE_KEYS = ("mm_per_px", "range_m", "focal_length_35mm_mm")


def load_config_text(directory, text):
    (directory / "a.toml").write_text(text)
    return load_config(directory / "a.toml")


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.name)
def test_example_config_loads_identically_with_bom_and_crlf(path, tmp_path, monkeypatch):
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/north").write_text("word\r\n", encoding="utf-8-sig")
    monkeypatch.setenv("SOUTH_STREAM_KEY", "key")
    config = load_config_text(tmp_path, path.read_text())
    assert create_named_sources(config.sources, [])
    (tmp_path / "a.toml").write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "a.toml") == config


def test_models_may_name_a_bundled_directory(tmp_path):
    assert load_config_text(tmp_path, 'models = "mlp-cnn"').models == "mlp-cnn"


def test_relative_paths_are_resolved_against_config_directory(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "a.toml").write_text('out = "site"\nmodels = "m"\n[[sources]]\nname = "a"\nurl = "a.mp4"')
    config = load_config(tmp_path / "a.toml")
    assert [config.out, config.models, config.sources[0].url] == [
        str(tmp_path / name) for name in ("site", "m", "a.mp4")
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('publsh = "x"', "publsh"),
        ('backend = "tpu"', r"\$.backend"),
        ("disk_budget_mb = 0", "disk_budget_mb"),
        ('curve = {secret_key = "a", allowed_clients = []}', "allowed_clients"),
        ("survey.ignore = [[0, 0, 1920, 80]]", "ignore must be .* fractions"),
        ("publish = ", "line 1|end of document"),
        ('sources = [{name = "a/b", url = "x"}]', r"the name 'a/b' must be .*sources\[0\]"),
        ('sources = [{name = "a", url = "x"}, {name = "a", url = "y"}]', "two sources are named 'a'"),
    ],
)
def test_invalid_config_error_names_cause(tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load_config(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("survey", "cause"),
    [
        *(
            (f"{key} = {invalid_value}", key)
            for key in SCALE_KEYS
            for invalid_value in ("nan", "inf", "0", "-1", '"3"', "1e-320")
        ),
        ("relative_uncertainty = 10", "relative_uncertainty"),
        ("relative_uncertainty = nan", "relative_uncertainty"),
        ("altitude_m = 3", "altitude_m"),
        ("mm_per_px = 1, range_m = 3", "mm_per_px .* range_m"),
        ("mm_per_px = 1, focal_length_35mm_mm = 24", "mm_per_px .* focal_length_35mm_mm"),
        ('grades.table = "din"', "grades.table"),
        ('grades.table = "aci_224r"', "requires an exposure: dry_air"),
        ('grades.exposure = "seawater"', "exposure is valid only with"),
        ("grades.limits_mm = [1]", "limits_mm .* only with"),
        *(
            (f'grades = {{table = "custom", limits_mm = {limits}, states = ["a", "b", "c"]}}', "limits_mm must")
            for limits in ("[]", "[2, 1]", "[1, 1]", "[0, 1]", "[1, inf]", "[nan, 1]")
        ),
        ('grades = {table = "custom", limits_mm = [1], states = ["a", "a"]}', "states must be 2 distinct"),
        ('grades = {table = "custom", limits_mm = [1], states = ["a", "CS4"]}', "states cannot include 'CS4'"),
    ],
)
def test_invalid_survey_error_names_key(tmp_path, survey, cause):
    for text in (f"survey = {{{survey}}}", f'sources = [{{name = "a", url = "x", survey = {{{survey}}}}}]'):
        with pytest.raises(ConfigError, match=cause):
            load_config_text(tmp_path, text)


SITE_CONFIG = """
survey = {range_m = 3, focal_length_35mm_mm = 24, relative_uncertainty = 0.2, grades.table = "aashto_prestressed"}
sources = [
    {name = "near", url = "x", survey = {range_m = 1, grades = {table = "aci_224r", exposure = "seawater"}}},
    {name = "rig", url = "y", survey.mm_per_px = 0.1},
]
"""
PRESTRESSED, SEAWATER = GradeConfig("aashto_prestressed"), GradeConfig("aci_224r", "seawater")


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("other", {}, SurveyConfig(None, 3, 24, 0.2, PRESTRESSED)),
        ("near", {}, SurveyConfig(None, 1, 24, 0.2, SEAWATER)),
        ("near", {"focal_length_mm": 70}, SurveyConfig(None, 1, 70, 0.2, SEAWATER)),
        ("near", {"mm_per_px": 0.5}, SurveyConfig(0.5, None, None, None, SEAWATER)),
        ("rig", {}, SurveyConfig(0.1, None, None, None, PRESTRESSED)),
        ("rig", {"range_m": 5}, SurveyConfig(None, 5, 24, 0.2, PRESTRESSED)),
    ],
)
def test_options_override_source_survey_which_overrides_global_survey(tmp_path, source, options, expected):
    assert resolve_survey(load_config_text(tmp_path, SITE_CONFIG), source, **options) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mm_per_px": float("nan")}, "--mm-per-px must"),
        ({"range_m": 0}, "--range-m must"),
        ({"focal_length_mm": float("inf")}, "--focal-length-mm must"),
        ({"mm_per_px": 1, "range_m": 3}, "--mm-per-px .* --range-m"),
        ({"focal_length_mm": 24}, "rig: mm_per_px .* focal_length"),
    ],
)
def test_invalid_option_error_names_option(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve_survey(load_config_text(tmp_path, SITE_CONFIG), "rig", **options)


def test_field_of_view_and_focal_length_override_each_other():
    with_focal_length = Config(survey=SurveyConfig(range_m=2, focal_length_35mm_mm=24))
    assert resolve_survey(with_focal_length, field_of_view_deg=70) == SurveyConfig(range_m=2, field_of_view_deg=70)
    with_field_of_view = Config(survey=SurveyConfig(range_m=2, field_of_view_deg=70))
    assert resolve_survey(with_field_of_view, focal_length_mm=24) == with_focal_length.survey
    assert resolve_survey(with_field_of_view, mm_per_px=0.1) == SurveyConfig(mm_per_px=0.1)
    with pytest.raises(ConfigError, match="only one"):
        resolve_survey(Config(), field_of_view_deg=70, focal_length_mm=24)


def test_utc_offset_is_validated():
    assert str(resolve_survey(Config(), utc_offset="-03:30").camera_timezone) == "UTC-03:30"
    for text in ("2", "+25:00", "CET", ""):
        with pytest.raises(ConfigError, match="such as"):
            resolve_survey(Config(), utc_offset=text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("template", ["{}", "{} \r\n", "\n\t{}\n\n", "{}\xa0\u200b\r"])
def test_secret_is_read_as_editors_and_shells_save_it(tmp_path, encoding, template):
    (tmp_path / "secret").write_bytes(template.format('a+b/c= "é"').encode(encoding))
    assert read_secret(str(tmp_path / "secret")) == 'a+b/c= "é"'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b"hunter\r\n2", "2 lines"),
        (b"hunter\t2", r"U\+0009"),
        (b"hunter\xe92", "save it as UTF-8"),
    ],
)
def test_invalid_secret_error_names_the_cause_but_not_the_secret(tmp_path, content, cause):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as error:
        read_secret(str(tmp_path / "secret"))
    assert "hunter" not in str(error.value).removeprefix(str(tmp_path))


@pytest.mark.parametrize("path", [r"C:\Users\logo.png", r"D:\Logos\logo.png"])
def test_windows_path_in_double_quotes_error_says_how_to_write_it(tmp_path, path):
    with pytest.raises(ConfigError, match=r"line 1.*in single quotes"):
        load_config_text(tmp_path, f'report.logo = "{path}"')
