"""Per-call tool state: carts and key-value stores.

A cart is a list of entries, each with a `line` number, an `item`, a `quantity` and any other arguments.
"""

from typing import Any

from rig.stubs import messages
from rig.stubs.messages import Arguments, StubResponse
from rig.suite.stubs import Stubs, Tool
from rig.text.formatting import is_equivalent

CartEntry = dict[str, Any]

_ITEM = {"type": "string", "minLength": 1}
_COUNT = {"type": "integer", "minimum": 1, "maximum": 1_000_000}
_NEW_ENTRY = {"item": _ITEM, "quantity": _COUNT}
_NEW_ENTRIES = {"type": "array", "items": {"type": "object", "properties": _NEW_ENTRY, "required": ["item"]}}


def _build_item_schema(alternative_key: str, properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "if": {"required": [alternative_key]},
        "else": {"required": ["item"]},
    }


_CART_PARAMETERS: dict[str, dict[str, Any]] = {
    "add": _build_item_schema("items", _NEW_ENTRY | {"items": _NEW_ENTRIES | {"maxItems": 100}}),
    "remove": _build_item_schema("line", _NEW_ENTRY | {"line": _COUNT}),
    "update": _build_item_schema(
        "line", {"item": _ITEM, "quantity": _COUNT | {"minimum": 0}, "line": _COUNT}
    ),
    "view": {"type": "object"},
    "clear": {"type": "object"},
}


def _apply_cart_action(action: str, cart: list[CartEntry], arguments: Arguments) -> StubResponse:
    for entry in cart:  # entries from initial_state or a Python stub may lack these keys
        if "line" not in entry:
            entry["line"] = _get_next_line_number(cart)
        entry.setdefault("quantity", 1)
    if action == "add":
        for new_entry in arguments.get("items", [arguments]):
            _add_entry(cart, new_entry)
    elif action == "clear":
        cart.clear()
    elif action != "view" and (error_response := _change_entry(action, cart, arguments)):
        return error_response
    return StubResponse(200, {"items": cart})


def _get_next_line_number(cart: list[CartEntry]) -> int:
    return int(max((entry.get("line", 0) for entry in cart), default=0)) + 1


def _get_item_attributes(entry: CartEntry) -> CartEntry:
    return {name: value for name, value in entry.items() if name not in ("line", "quantity")}


def _add_entry(cart: list[CartEntry], new_entry: CartEntry) -> None:
    attributes, quantity = _get_item_attributes(new_entry), int(new_entry.get("quantity", 1))
    for entry in cart:
        if is_equivalent(entry["item"], new_entry["item"]) and is_equivalent(
            _get_item_attributes(entry), attributes
        ):
            entry["quantity"] += quantity
            return
    cart.append({"line": _get_next_line_number(cart), **attributes, "quantity": quantity})


def _change_entry(action: str, cart: list[CartEntry], arguments: Arguments) -> StubResponse | None:
    lookup_key = "line" if "line" in arguments else "item"
    matches = [entry for entry in cart if is_equivalent(entry[lookup_key], arguments[lookup_key])]
    if action == "remove" and len(matches) > 1:
        attributes = _get_item_attributes(arguments).items()
        matches = [
            entry
            for entry in matches
            if all(is_equivalent(entry.get(name), value) for name, value in attributes)
        ]
    if not matches:
        return StubResponse(404, {"error": f"the cart has no such {lookup_key}", "items": cart})
    if len(matches) > 1:
        return StubResponse(
            409, {"error": "several lines have that item; name one with `line`", "items": cart}
        )
    [entry] = matches
    if action == "update":
        entry |= {name: value for name, value in arguments.items() if name != lookup_key}
    else:
        entry["quantity"] -= int(arguments.get("quantity") or entry["quantity"])
    if entry["quantity"] <= 0:
        cart.remove(entry)
    return None


State = dict[str, Any]

_KEY_SCHEMA = {"type": "object", "properties": {"key": {"type": ["string", "integer"]}}, "required": ["key"]}
_STORE_PARAMETERS: dict[str, dict[str, Any]] = {
    "set": _KEY_SCHEMA,
    "get": _KEY_SCHEMA,
    "delete": _KEY_SCHEMA,
    "list": {"type": "object"},
}


def create_initial_state(stubs: Stubs) -> State:
    empty: State = {
        tool.state_name: [] if tool.cart else {} for tool in stubs.tools.values() if tool.state_name
    }
    state: State = messages.copy_json(empty | stubs.initial_state)
    return state


def get_action_schema(tool: Tool) -> dict[str, Any] | None:
    """Return the argument schema of the tool's cart or store action, if it has one."""
    if tool.cart:
        return _CART_PARAMETERS[tool.cart]
    return _STORE_PARAMETERS[tool.store] if tool.store else None


def get_advertised_schema(tool: Tool) -> dict[str, Any]:
    """Return the argument schema that is shown to a language model."""
    if (
        tool.parameters == {"type": "object"}
        and tool.using is None
        and (action_schema := get_action_schema(tool))
    ):
        return action_schema
    return {"type": "object"} | tool.parameters


def apply_action(tool: Tool, state: State, arguments: Arguments) -> StubResponse:
    assert tool.state_name
    if tool.cart:
        return _apply_cart_action(tool.cart, state.setdefault(tool.state_name, []), arguments)
    store = state.setdefault(tool.state_name, {})
    if tool.store == "list":
        return StubResponse(200, store)
    key = str(arguments["key"])
    if tool.store == "set":
        fields = {name: value for name, value in arguments.items() if name != "key"}
        store[key] = fields["value"] if fields.keys() == {"value"} else fields
    if key not in store:
        return StubResponse.from_error(404, f"nothing is stored under {key!r:.100}")
    return StubResponse(200, {"key": key, "value": store.pop(key) if tool.store == "delete" else store[key]})
