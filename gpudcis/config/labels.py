"""How class names in annotation files are read."""

from typing import Literal, get_args

from pydantic import Field, field_validator

from gpudcis.config.section import SettingsSection

OutlineClass = Literal[
    "dcis",
    "invasive",
    "benign",
    "epithelium",
    "stroma",
    "lymphocytes",
    "necrosis",
    "fat",
    "blood",
    "vessel",
    "calcification",
    "debris",
    "cautery",
    "fold",
    "ignore",
]
OUTLINE_CLASSES: tuple[OutlineClass, ...] = get_args(OutlineClass)
ClassMapping = Literal[OutlineClass, "skip"]
"""`ignore` marks tissue to leave out; `skip` marks an annotation that does not label the tissue inside it."""

# Tumor, Other, Positive and Negative are absent on purpose: each means different things in different laboratories.
_DEFAULT_NAMES: dict[ClassMapping, tuple[str, ...]] = {
    "dcis": ("dcis", "ductal carcinoma in situ"),
    "invasive": ("invasive", "invasive carcinoma", "invasive tumor", "invasive tumour", "idc", "ilc"),
    "benign": ("benign", "normal"),
    "epithelium": ("epithelium",),
    "stroma": ("stroma",),
    "lymphocytes": ("lymphocytes", "lymphocyte", "immune cells"),
    "necrosis": ("necrosis",),
    "fat": ("fat", "adipose"),
    "blood": ("blood",),
    "vessel": ("vessel",),
    "calcification": ("calcification",),
    "debris": ("debris",),
    "cautery": ("cautery",),
    "fold": ("fold",),
    "ignore": ("ignore*", "ignore", "exclude", "artefact", "artifact"),
    "skip": ("region*",),
}


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


class LabelSettings(SettingsSection):
    """The `labels` section."""

    classes: dict[str, ClassMapping] = Field(default_factory=dict)
    """The class of each name in annotation files. These extend and override the default names."""

    @field_validator("classes")
    @classmethod
    def _check_unique_mappings(cls, classes: dict[str, ClassMapping]) -> dict[str, ClassMapping]:
        spellings: dict[str, str] = {}
        for name, mapping in classes.items():
            first = spellings.setdefault(_normalize_name(name), name)
            if classes[first] != mapping:
                raise ValueError(f"{first!r} and {name!r} are one name with two meanings; keep one")
        return classes

    def resolve_class(self, name: str) -> ClassMapping | None:
        """Return the class that `name` maps to, or None. QuPath's `DCIS: solid` falls back to `DCIS`."""
        mappings = {default_name: mapping for mapping, names in _DEFAULT_NAMES.items() for default_name in names}
        mappings |= {_normalize_name(custom_name): mapping for custom_name, mapping in self.classes.items()}
        return mappings.get(_normalize_name(name)) or mappings.get(_normalize_name(name.partition(":")[0]))
