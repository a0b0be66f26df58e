"""The one Jinja environment, for every HTML page. Autoescaping is always on."""

from base64 import b64encode
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


def render_template(template_name: str, **values: Any) -> str:
    """Render `template_name`, a path inside the package such as `report/pages/report.html`."""
    return _get_environment().get_template(template_name).render(values)


def write_page(path: Path, template_name: str, **values: Any) -> None:
    """Render `template_name` to `path` as UTF-8. Lone surrogates, from file names that are not UTF-8, are escaped."""
    # Streaming avoids joining megabytes of base64 into one string of two-byte characters.
    with path.open("wb") as file:
        _get_environment().get_template(template_name).stream(values).dump(file, "utf-8", "backslashreplace")


def format_measure(value: float | None, unit: str = "") -> str:
    """Format `value` to three significant figures, without an exponent and without rounding it to zero."""
    if value is None:
        return "–"
    decimals = 0 if value >= 100 or value == 0 else 1 if value >= 10 else 2 if value >= 1 else 3
    number = "< 0.001" if 0 < value < 0.001 else f"{value:,.{decimals}f}"
    return f"{number}\N{NO-BREAK SPACE}{unit}" if unit else number


def encode_data_url(content: bytes, media_type: str) -> Markup:
    """Return a `data:` URL for `content`. It is marked safe, which saves escaping megabytes of base64."""
    return Markup(f"data:{media_type};base64,{b64encode(content).decode()}")


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("gpudcis", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["measure"] = format_measure
    environment.filters["data_url"] = encode_data_url
    return environment
