"""`python -m pmlang.frontends.onnx` prints the table of supported operators that the manual shows."""

import onnx

from pmlang.frontends.onnx.translation import TRANSLATORS
from pmlang.frontends.onnx.walking import has_body

_DOMAINS = ("ai.onnx.ml", "com.microsoft", "qonnx.custom_op.general")


def support_table() -> str:
    schemas = {schema.name: schema for schema in onnx.defs.get_all_schemas() if not schema.domain}
    others = schemas.keys() - TRANSLATORS.keys()
    expanded = {name for name in others if has_body(schemas[name])}
    rows = {
        "Translated": schemas.keys() & TRANSLATORS.keys(),
        **{
            f"Translated, from `{domain}`": {
                name.rpartition(".")[2] for name in TRANSLATORS if domain in name
            }
            for domain in _DOMAINS
        },
        "Expanded from ONNX's own definition, if that uses only the above": expanded,
        "Refused": others - expanded,
    }
    lines = [f"| {how} | {', '.join(sorted(names))} |" for how, names in rows.items()]
    return "\n".join(["| How | Operators |", "|---|---|", *lines])


if __name__ == "__main__":
    print(support_table())
