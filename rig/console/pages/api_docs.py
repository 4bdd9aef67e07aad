"""The JSON API's documentation page, rendered from its OpenAPI description."""

from collections import defaultdict
from typing import Any

from fastapi.responses import HTMLResponse

from rig.console.web import Page, Visit

page = Page("API", "/docs", "braces")


@page.html.get("/docs")
def render_api_docs(visit: Visit) -> HTMLResponse:
    description = visit.request.app.openapi()
    groups = defaultdict(list)
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            groups[operation["tags"][0]].append((method.upper(), path, operation))
    schemas = description["components"]["schemas"]
    return visit.render(
        "api_docs.html",
        groups=groups,
        schemas=schemas,
        format_type=_format_type,
        get_schema_name=_get_schema_name,
    )


def _format_type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return _get_schema_name(schema) or ""
    if "anyOf" in schema:
        return " or ".join(map(_format_type, schema["anyOf"]))
    if "enum" in schema:
        return " | ".join(map(str, schema["enum"]))
    return (
        f"list of {_format_type(schema['items'])}" if schema.get("items") else str(schema.get("type", "any"))
    )


def _get_schema_name(schema: dict[str, Any]) -> str | None:
    """Return the name of the component schema that `schema` references, directly or as an item."""
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    inner = filter(None, [*schema.get("anyOf", ()), schema.get("items")])
    return next(filter(None, map(_get_schema_name, inner)), None)
