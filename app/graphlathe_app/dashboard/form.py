"""The upload form's fields, read from `Options` so that a new option appears by itself."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from graphlathe.options import Options

# Where the API's description says too little for a form.
_HINTS = {
    "target": "The device of the export by default; edge is for converters and NPUs.",
    "format": "pt2 opens in stock PyTorch; fastest races every runtime.",
    "accelerator": "Split the graph between this and the CPU.",
}


@dataclass
class Field:
    name: str
    kind: str  # A JSON type.
    choices: list[str]
    default: Any
    hint: str

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").capitalize()


@cache
def option_fields() -> list[Field]:
    fields = []
    for name, schema in Options.model_json_schema()["properties"].items():
        usual = schema.get("anyOf", [schema])[0]
        hint = _HINTS.get(name) or schema.get("description", "").replace("`", "")
        fields.append(Field(name, usual["type"], usual.get("enum", []), schema["default"], hint))
    return fields
