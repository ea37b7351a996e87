"""Prints the schema as the runtime's `format.h`: `python -m buildsys.bundle.c_header > runtime/src/format.h`."""

from __future__ import annotations

from buildsys.bundle import schema


def c_header() -> str:
    lines = [
        "// Generated from buildsys/bundle/schema.py by `make format-header`. Do not edit.",
        "#pragma once",
        "",
        "#include <stdint.h>",
        "",
        f"#define FORMAT_VERSION {schema.FORMAT_VERSION}",
        f'#define FORMAT_MAGIC "{schema.MAGIC.decode()}"',
        f'#define INDEX_FILE "{schema.INDEX_FILE}"',
        f"#define NO_ROW ({schema.NONE})",
        "",
    ]
    for name, members in schema.ENUMERATIONS.items():
        lines += ["enum {", *(f"  {name}_{member},".upper() for member in members), "};", ""]
    lines += ["struct span {", "  int64_t first, count;", "};", ""]
    for table in schema.TABLES.values():
        if table.fields:
            lines += [f"// {table.comment}", f"struct {table.record}_record {{"]
            for name, field in table.fields.items():
                note = {"integer": field.enumeration and f"{field.enumeration.upper()}_*"}.get(field.kind, field.table)
                ctype = "struct span" if field.kind == "span" else "int64_t"
                lines.append(f"  {ctype} {name};" + (f"  // {note}" if note else ""))
            lines += ["};", ""]
    lines += ["// TABLE(name, record type, the rule of each field)", "#define FOR_EACH_TABLE(TABLE) \\"]
    for name, table in schema.TABLES.items():
        record = f"struct {table.record}_record" if table.fields else "char"
        rules = "".join(f" \\\n    {_rule(field_name, field)}" for field_name, field in table.fields.items())
        lines.append(f"  TABLE({name}, {record},{rules}) \\")
    return "\n".join(lines).removesuffix(" \\") + "\n"


def _rule(name: str, field: schema.Field) -> str:
    if field.kind == "span":
        return f"SPAN({name}, {field.table})"
    if field.kind == "reference":
        return f"REFERENCE({name}, {field.table}, {field.low})"
    limits = {schema.SMALLEST: "INT64_MIN", schema.LARGEST: "INT64_MAX"}
    return f"INTEGER({name}, {limits.get(field.low, field.low)}, {limits.get(field.high, field.high)})"


if __name__ == "__main__":
    print(c_header(), end="")
