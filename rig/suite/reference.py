"""Generates the suite's JSON Schema, with each field's docstring as its description.

pydantic can read field docstrings, but only at class creation, which would slow the start of every command.
"""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from rig.suite.fields import Section
from rig.suite.noise import Matrix, Noise
from rig.suite.schema import Suite


def read_field_descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each field that has one, by field name."""
    owners = (Noise, *model.__bases__) if model is Matrix else reversed(model.__mro__)
    descriptions: dict[str, str] = {}
    for owner in (base for base in owners if issubclass(base, Section)):
        [definition] = ast.parse(inspect.getsource(owner)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    descriptions[name] = inspect.cleandoc(text)
    return {name: text for name, text in descriptions.items() if name in model.model_fields}


_VARIABLE = {"type": "string", "pattern": r"\$\{\w+"}


class _SuiteSchemaGenerator(GenerateJsonSchema):
    """Accepts what the loader accepts: `${NAME}` for a number or a choice, and a single item for a list."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        json_schema, model = super().model_schema(schema), schema["cls"]
        for name, description in read_field_descriptions(model).items():
            json_schema["properties"][model.model_fields[name].alias or name]["description"] = description
        return json_schema

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), _VARIABLE]}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), _VARIABLE]}

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        return {"anyOf": [super().literal_schema(schema), _VARIABLE]}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        inner = super().function_before_schema(schema)
        return {"anyOf": [inner, inner["items"]]} if "items" in inner else inner

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_suite_schema() -> dict[str, Any]:
    schema = Suite.model_json_schema(schema_generator=_SuiteSchemaGenerator)
    schema["required"].remove("name")
    return {"$schema": _SuiteSchemaGenerator.schema_dialect, **schema, "patternProperties": {"^x-": {}}}
