"""Reading a YAML settings file into plain values for a Pydantic model."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel

from gpudcis.errors import InputError

MAX_BYTES = 256 << 10
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Keeps keys as text, so that the class names `No` and `01` survive, and rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = f"{_TAG}str"
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, model: type[BaseModel]) -> Any:
    """Return the content of the file at `path`, normalised for validation by `model`. Raises `InputError`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 10} kB; is this the settings file?")
        return _normalize_value(yaml.load(content, _Loader), model)
    except OSError as error:
        raise InputError(f"{path}: cannot read the settings: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error


def _normalize_value(value: Any, annotation: Any) -> Any:
    """Treat a null section as empty and a scalar as a list of one, and match choices case-insensitively."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal and isinstance(value, str):
        return next((choice for choice in arguments if str(choice).lower() == value.strip().lower()), value)
    if origin is tuple and arguments[1:] == (...,):
        items = [] if value is None else value if isinstance(value, list) else [value]
        return [_normalize_value(item, arguments[0]) for item in items]
    is_section = origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel)
    if value is None and (is_section or origin is dict):
        return {}
    if origin is dict and isinstance(value, dict):
        return {key: _normalize_value(item, arguments[1]) for key, item in value.items()}
    if is_section and isinstance(value, dict):
        field_annotations = {name: field.annotation for name, field in annotation.model_fields.items()}
        return {key: _normalize_value(item, field_annotations.get(key)) for key, item in value.items()}
    return value
