"""The model card, generated from a bundle's manifest."""

from typing import Any

import yaml

from gpudcis.models.bundle import BundleManifest, BundlePart

_LIMITS = """\
- For research, not diagnosis.
- Cross-validated figures are optimistic: hyperparameters and thresholds were selected on the same folds, and patients
  from one source are similar. Validate on your own patients with `gpudcis evaluate`.
- Scores are calibrated for the odds of the classes in `prior_odds`, which are even unless stated. Where more
  regions are benign, a score overstates the probability of DCIS. False flags increase with the number of regions.
- The model covers only the lesions, stains and scanners in its training data.
- A part that was copied from a base model remains under that model's terms."""


def render_model_card(manifest: BundleManifest) -> str:
    """Return the Markdown text of `MODEL_CARD.md`."""
    sections = [_render_section("Tissue forests", manifest.tissue, {"classes": list(manifest.tissue.classes)})]
    if manifest.network:
        sections.append(_render_section("Tissue network", manifest.network, {}))
    if regions := manifest.regions:
        thresholds = {"threshold": regions.threshold, "invasive_threshold": regions.invasive_threshold}
        sections.append(_render_section("Region classifier", regions, thresholds))
    return "\n\n".join(["# Model card", *sections, "## Limits", _LIMITS]) + "\n"


def _render_section(title: str, part: BundlePart, fields: dict[str, Any]) -> str:
    record = dict(part.record)
    data = record.pop("data", "") or "Not stated. Give the data's source, credit and terms as `training.data`."
    fields = fields | record | {"analysis": part.analysis.model_dump()}
    listing = yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=110)
    paragraphs = [f"## {title}", "### Data, credit and terms", data.strip(), "### Figures and settings"]
    return "\n\n".join([*paragraphs, f"```yaml\n{listing}```"])
