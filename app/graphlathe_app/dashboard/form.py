"""The upload form's fields, read from `Options` so that a new option appears by itself."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

from graphlathe.options import Options

# Where the API's description says too little for a form.
_HINTS = {
    "target": "The device of the export by default; edge is for converters and NPUs.",
    "format": "pt2 opens in stock PyTorch, fastest races the runtimes, tflite and pte suit phones.",
    "accelerator": "Split the graph between this and the CPU.",
}


@dataclass
class Field:
    name: str
    kind: str  # A JSON type, or `json` for a value that has no shorter spelling.
    choices: list[str]
    default: Any
    hint: str
    bounds: dict[str, float | None]

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").capitalize()


def _kind(schema: dict[str, Any]) -> str:
    nested = schema.get("type") == "array" and schema["items"].get("type") != "string"
    return "json" if nested else schema.get("type", "json")


@cache
def option_fields() -> list[Field]:
    fields = []
    for name, schema in Options.model_json_schema()["properties"].items():
        usual = schema.get("anyOf", [schema])[0]
        hint = _HINTS.get(name) or schema.get("description", "").replace("`", "")
        bounds = {"min": usual.get("minimum"), "max": usual.get("maximum")}
        choices = usual.get("enum", [])
        fields.append(Field(name, _kind(usual), choices, schema.get("default"), hint, bounds))
    return fields


def typed(value: Any) -> str:
    """A value as one would type it into its field. upload.js reads JSON in any of them."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(map(_is_word, value)):
        return ", ".join(value)
    return json.dumps(value, ensure_ascii=False)


def _is_word(item: Any) -> bool:
    return isinstance(item, str) and item == item.strip() and not {",", "[", "{"} & {*item}
