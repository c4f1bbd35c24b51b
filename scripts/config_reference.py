"""Prints the table of keys that ends docs/configuration.md. A test holds the two equal."""

import json

from pydantic_core import to_jsonable_python

from treadle.config import known_keys

print("| key | default | meaning |\n|---|---|---|")
for key, field in known_keys().items():
    if field.description:
        default = (
            "required" if field.is_required() else json.dumps(to_jsonable_python(field.default))
        )
        shown = default if len(default) < 24 else "see `treadle config`"
        print(f"| `{key}` | {shown} | {' '.join(field.description.split())} |")
