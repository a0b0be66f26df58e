import pytest

from gpudcis.config import Settings, load_settings
from gpudcis.errors import InputError


def load_text(directory, text):
    (directory / "settings.yaml").write_text(text, encoding="utf-8")
    return load_settings(directory / "settings.yaml")


@pytest.mark.parametrize("text", ["", "# nothing\n", "reading:\n  # decoder: tiff\nlabels:\n  classes:\n"])
def test_omitted_keys_keep_defaults(tmp_path, text):
    assert load_text(tmp_path, text) == Settings() == load_settings(None)


def test_choices_are_case_insensitive_and_scalar_is_list(tmp_path):
    settings = load_text(tmp_path, "\ufeffreading: {decoder: OpenSlide}\r\noutput:\r\n  formats: ASAP\r\n")
    assert (settings.reading.decoder, settings.output.formats) == ("openslide", ("asap",))


def test_class_names_are_not_coerced(tmp_path):
    labels = load_text(tmp_path, "labels:\n  classes: {No: Benign, 010: DCIS, Läsion: skip, Normal: stroma}\n").labels
    names = ["no", "010", "LÄSION", "normal", "DCIS: solid", "Invasive_carcinoma", "Tumor"]
    assert [labels.resolve_class(name) for name in names] == [
        "benign",
        "dcis",
        "skip",
        "stroma",
        "dcis",
        "invasive",
        None,
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("output:\n  crop: 3\n", "output.crop: unknown key"),
        ("output:\n  crops: 3\noutput:\n  formats: []\n", "line 3: .*'output' is set twice"),
        ("output:\n\tcrops: 3\n", "line 2: .*indent with spaces"),
        ("output:\n  crops:3\n", "output: .*`key: value`, not 'crops:3'"),
        ("remote:\n  webhook_url:https://host/secret\n", "remote: .*`key: value`, not text with a URL$"),
        ("output:\n  crops:\n", "output.crops: .*not empty"),
        ("output:\n  crops: 2024-13-45\n", "not valid YAML: month"),
        ("reading:\n  decoder: fast\n", "reading.decoder: .*not 'fast'"),
        ("labels:\n  classes: {Tumor: dcis, tumor: invasive}\n", "one name with two meanings"),
        ("output: !!python/name:os.getcwd\n", "not valid YAML"),
        pytest.param("#" * 300_000, "limit of 256 kB", id="huge"),
    ],
)
def test_invalid_settings_raise_one_line_error(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause) as error:
        load_text(tmp_path, text)
    assert "settings.yaml" in str(error.value)
    assert "\n" not in str(error.value)
