"""The public surface as sets of lines: a release may add lines, and never remove one."""

import inspect
import json
import pkgutil
from importlib import import_module

from pydantic import BaseModel

import rig


def describe_schema(schema, *, with_types=True):
    """One line for each key path of a JSON Schema. Class names and descriptions are left out."""

    def walk(node, path, references):
        if not isinstance(node, dict):
            return
        if (reference := node.get("$ref")) and reference not in references:
            yield from walk(schema["$defs"][reference.rpartition("/")[2]], path, {*references, reference})
        for option in (*node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from walk(option, path, references)
        for value in node.get("enum", [node["const"]] if "const" in node else ()):
            yield f"{path} takes {json.dumps(value)}"
        if with_types and "type" in node:
            yield f"{path} is {node['type']}"
        if with_types and "default" in node:
            yield f"{path} defaults to {json.dumps(node['default'])}"
        for name, child in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from walk(child, f"{path}.{name}", references)
        for name in node.get("required", ()) if with_types else ():
            yield f"{path}.{name} is required"
        for child in (node.get("items"), node.get("additionalProperties"), *node.get("prefixItems", ())):
            yield from walk(child, f"{path}[]", references)

    return set(walk(schema, "$", set()))


def find_record_models():
    """The models of the `record` and `store` packages, whichever module defines them."""
    for package in map(import_module, ("rig.record", "rig.store")):
        for module_info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for model in vars(import_module(module_info.name)).values():
                if (
                    inspect.isclass(model)
                    and issubclass(model, BaseModel)
                    and model.__module__ == module_info.name
                ):
                    yield model


def describe_commands(command, name="rig"):
    lines = {name}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    lines |= {f"{name} argument {index + 1}" for index in range(len(arguments))}
    for option in (parameter for parameter in command.params if parameter not in arguments):
        lines |= {f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts)}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        lines |= describe_commands(subcommand, f"{name} {subcommand_name}")
    return lines


def resolve_path(path):
    """`path` is `module:name` or `module:name.attribute`. A field resolves to its annotation."""
    module_name, _, qualified_name = path.partition(":")
    target = rig if module_name == "rig" else import_module(module_name)
    for name in qualified_name.split("."):
        bases = inspect.getmro(target) if inspect.isclass(target) else ()
        annotations = {key: value for base in bases for key, value in inspect.get_annotations(base).items()}
        target = getattr(target, name) if hasattr(target, name) else annotations[name]
    return target
