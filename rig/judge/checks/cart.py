"""Normalizes the cart formats that agents send into `CartItem`s. Ambiguous input is rejected."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from rig.suite.order import format_json
from rig.text.formatting import parse_embedded_json, to_number
from rig.text.language import parse_word_set
from rig.text.orders import format_modifier, get_action, get_name_forms, split_actions, split_count

# Keys are compared in lower case, without _ and -.
CONTAINER_KEYS = parse_word_set(
    "items lineitems orderitems cartitems lines products cart basket order data result"
)
NAME_KEYS = (
    *("item", "itemname", "menuitem", "product", "productname", "dish", "modifier", "modifiername", "option"),
    *("optionname", "topping", "ingredient", "name", "displayname", "title", "label", "itemid", "menuitemid"),
    *("productid", "modifierid", "optionid", "sku", "id"),
)
GROUP_NAME_KEYS = ("group", "groupname", "modifiergroup", "groupid", "modifiergroupid")
ITEM_KEYS = parse_word_set("item itemname itemid menuitem product productname dish sku")
QUANTITY_KEYS = parse_word_set("quantity qty count")
ACTION_KEYS = parse_word_set("action modifieraction")
AMBIGUOUS_ACTION_KEYS = parse_word_set("type kind op operation amount portion level value")
MODIFIER_KEYS = parse_word_set(
    "modifiers mods modifications options selectedoptions customizations customisations"
    " toppings addons extras"
)
GROUP_KEYS = parse_word_set("modifiergroups optiongroups groups")
IGNORED_KEY_PATTERN = re.compile(r"\A(?:line|uid|uuid)\Z|price|total|cost")
_REMOVAL_KEYS = parse_word_set("removed deleted voided cancelled canceled")


@lru_cache(maxsize=4096)
def normalize_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def pop_names(entries: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    names = []
    for value in [entries.pop(key) for key in keys if key in entries]:
        if isinstance(value, dict):  # as in {"product": {"id": 7, "name": "Fries"}}
            inner = {normalize_key(name): item for name, item in value.items()}
            names += pop_names(inner, NAME_KEYS)
            entries |= inner
        elif type(value) in (str, int) and str(value).strip():
            names.append(str(value).strip())
    return names


@lru_cache(maxsize=4096)
def get_key_action(key: str) -> str | None:
    return "side" if key in ("ontheside", "onside") else None if key == "side" else get_action(key)


def may_cancel_entry(key: str, value: Any, depth: int) -> bool:
    """Whether the field may cancel its entry: `selected: false` on a modifier, `voided: true` on an item."""
    return isinstance(value, bool) and (bool(depth) or (value and key.removeprefix("is") in _REMOVAL_KEYS))


@dataclass(slots=True)
class CartItem:
    """An item, or a modifier."""

    names: list[str]
    """The name and the ids, any of which can match the expected name."""
    quantity: float | None = None
    actions: frozenset[str] = frozenset()
    may_be_extra: bool = False
    """Listed under `extras`, which some menus use for any addition."""
    groups: list[str] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    modifiers: list[CartItem] = field(default_factory=list)
    forms: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.forms = collect_name_forms(self.names)

    def extract_quantity(self) -> CartItem:
        """Move a count in the name ("2 burgers") to `quantity`."""
        if self.quantity is None and (split := split_count(self.names[0])):
            return self._copy_with([split[1], *self.names[1:]], split[0], self.actions)
        return self

    def extract_actions(self) -> CartItem:
        """Move the actions in the name ("no onions") to `actions`."""
        actions = split_actions(self.names[0])[0]
        if "no" in self.actions and "no" not in actions:
            return self  # "no" to an "extra shot"
        names = [split_actions(name)[1] for name in self.names]
        return self if names == self.names else self._copy_with(names, self.quantity, self.actions | actions)

    def _copy_with(self, names: list[str], quantity: float | None, actions: frozenset[str]) -> CartItem:
        return CartItem(names, quantity, actions, self.may_be_extra, self.groups, self.fields, self.modifiers)

    def describe(self, quantity: float | None = None) -> str:
        quantity = quantity or self.quantity or 1
        name = format_modifier(self.names[0], self.actions)
        name = name if quantity == 1 else f"{quantity:g} x {name}"
        name = f"{self.groups[0]}: {name}" if self.groups else name
        details = [f"{key} {format_json(value, 60)}" for key, value in self.fields.items()]
        details += [modifier.describe() for modifier in self.modifiers]
        return f"{name} ({', '.join(details)})" if details else name


def collect_name_forms(names: list[str]) -> frozenset[str]:
    return get_name_forms(names[0]) if len(names) == 1 else frozenset().union(*map(get_name_forms, names))


MAX_ITEMS = 2000
"""Items and modifiers together."""
MAX_DEPTH = 8


class UnreadableCartError(Exception):
    """The message gives the location, the cause and the fix."""


class CartReader:
    def __init__(self, modifiers_in: Collection[str] = (), ignore: Collection[str] = ()) -> None:
        self._modifier_keys = MODIFIER_KEYS | set(map(normalize_key, modifiers_in))
        self._ignored_keys = set(map(normalize_key, ignore))
        self._item_count = 0

    def read(self, cart: Any, path: str | None = None, *, is_cart: bool = False) -> list[CartItem]:
        """`is_cart` means that the value is known to be the cart itself, not an object that contains it."""
        for part in path.split(".") if path else ():
            cart = parse_embedded_json(cart)
            entries = (
                {str(index): item for index, item in enumerate(cart)} if isinstance(cart, list) else cart
            )
            if not isinstance(entries, dict) or part not in entries:
                raise UnreadableCartError(f"there is no {part!r} in {_format_value(cart)}. Correct `path`")
            cart = entries[part]
        return self._read_items(cart, is_cart or bool(path), 0)

    def is_plain_field(self, name: str) -> bool:
        try:
            return bool(self._read_item({"item": "any", name: "any"}, 0).fields)
        except UnreadableCartError:
            return False

    def _read_items(self, cart: Any, is_cart: bool, depth: int) -> list[CartItem]:
        cart = parse_embedded_json(cart)
        if isinstance(cart, list):
            return [cart_item for raw in cart if (cart_item := self._read_item(raw, 0)).quantity != 0]
        if is_cart and cart in (None, {}):
            return []
        if isinstance(cart, dict) and depth < MAX_DEPTH:
            entries = self._normalize_entries(cart)
            container_keys = [
                key for key in entries if key in CONTAINER_KEYS and _may_contain_items(entries[key])
            ]
            list_keys = [key for key, value in entries.items() if value and isinstance(value, list)]
            is_item = not ITEM_KEYS.isdisjoint(entries)
            if len(container_keys) == 1 and not is_item and set(list_keys) <= set(container_keys):
                return self._read_items(entries[container_keys[0]], True, depth + 1)
            if (is_item or entries.keys() & QUANTITY_KEYS) and not container_keys:
                return self._read_items([cart], True, depth)
            is_count_mapping = all(type(value) is int for value in cart.values())
            if is_cart and is_count_mapping and not any(map(IGNORED_KEY_PATTERN.search, entries)):
                return self._read_items(
                    [{"item": name, "qty": count} for name, count in cart.items()], True, depth
                )
        raise UnreadableCartError(
            f"{_format_value(cart)} has no unambiguous list of items. Name one with `path`"
        )

    def _normalize_entries(self, mapping: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for name, value in mapping.items()
            if (key := normalize_key(name)) not in self._ignored_keys
        }

    def _read_item(self, raw: Any, depth: int) -> CartItem:
        self._item_count += 1
        if self._item_count > MAX_ITEMS or depth > MAX_DEPTH:
            raise UnreadableCartError(
                f"it has over {MAX_ITEMS:,} items and modifiers, or is nested over {MAX_DEPTH} levels deep"
            )
        if isinstance(raw, str) and raw.strip():
            return CartItem([raw.strip()])
        entries = self._normalize_entries(raw) if isinstance(raw, dict) else {"name": raw}
        cart_item = CartItem(pop_names(entries, NAME_KEYS), groups=pop_names(entries, GROUP_NAME_KEYS))
        if not cart_item.names:
            raise UnreadableCartError(
                f"{_format_value(raw)} has no name. A line needs `item`, `name` or `id`"
            )
        for key, value in entries.items():
            if not (value in (None, "", [], {}) or IGNORED_KEY_PATTERN.search(key)):
                self._read_field(cart_item, key, value, depth)
        return cart_item

    def _read_field(self, cart_item: CartItem, key: str, value: Any, depth: int) -> None:
        action = get_key_action(key)
        if key in QUANTITY_KEYS:
            quantity = to_number(value)
            if quantity is None or quantity < 0 or (depth and not quantity) or cart_item.quantity is not None:
                raise UnreadableCartError(
                    f"{cart_item.names[0]!r:.60} has a {key} of {_format_value(value)}, "
                    "which is not a valid count"
                )
            cart_item.quantity = round(quantity, 3)
        elif depth and (key in ACTION_KEYS or (key in AMBIGUOUS_ACTION_KEYS and get_action(str(value)))):
            word = "".join(pop_names({"name": value}, ("name",))[:1]) or _format_value(value)
            cart_item.actions |= {get_action(word) or word.lower()} - {"add"}
        elif depth and action and isinstance(value, bool) and (value or action != "add"):
            cart_item.actions |= {action} - {"add"} if value else set()
        elif key in GROUP_KEYS:
            cart_item.modifiers += self._read_groups(value, depth + 1)
        elif key in self._modifier_keys or (action and isinstance(value, list)):
            cart_item.modifiers += self._read_modifiers(value, depth + 1, key)
        elif isinstance(value, dict | list) or may_cancel_entry(key, value, depth):
            fix = (
                "List it under `modifiers_in` or `ignore`"
                if _is_container(value)
                else "List it under `ignore`"
            )
            raise UnreadableCartError(
                f"{cart_item.names[0]!r:.60} has {key} {_format_value(value)}, of unknown meaning. {fix}"
            )
        else:
            cart_item.fields[key] = value

    def _read_groups(self, groups: Any, depth: int) -> Iterator[CartItem]:
        if not isinstance(groups, list):
            yield from self._read_modifiers(groups, depth, "")
            return
        for group in groups:
            entries = self._normalize_entries(group) if isinstance(group, dict) else {}
            names = pop_names(entries, (*GROUP_NAME_KEYS, "name", "displayname", "title", "id"))
            lists = [value for value in entries.values() if value and isinstance(value, list)]
            if not names or len(lists) > 1 or not (lists or all(not value for value in entries.values())):
                raise UnreadableCartError(
                    f"the group {_format_value(group)} needs a name, and one list of modifiers"
                )
            yield from (
                replace(modifier, groups=names)
                for modifiers in lists
                for modifier in self._read_modifiers(modifiers, depth, "")
            )

    def _read_modifiers(self, modifiers: Any, depth: int, key: str) -> Iterator[CartItem]:
        actions = {get_key_action(key) or "add"} - {"add"}
        modifiers = parse_embedded_json(modifiers)
        if isinstance(modifiers, str):
            modifiers = [part.strip() for part in re.split("[,;]", modifiers) if part.strip()]
        for raw in modifiers if isinstance(modifiers, list) else [modifiers]:
            keys = set(map(normalize_key, raw)) if isinstance(raw, dict) else {"name"}
            if keys == {"name", "value"}:
                entries = {normalize_key(name): value for name, value in raw.items()}
                cart_items = list(self._read_modifier_pair(str(entries["name"]), entries["value"], depth))
            elif not keys.isdisjoint(NAME_KEYS):
                cart_items = [self._read_item(raw, depth)]
            elif not keys.isdisjoint(GROUP_NAME_KEYS):
                cart_items = list(self._read_groups([raw], depth))
            else:
                cart_items = [
                    cart_item
                    for name, value in raw.items()
                    for cart_item in self._read_modifier_pair(name, value, depth)
                ]
            for cart_item in cart_items:
                cart_item.actions |= actions
                cart_item.may_be_extra |= key == "extras"
            yield from cart_items

    def _read_modifier_pair(self, name: str, value: Any, depth: int) -> Iterator[CartItem]:
        """`onions: false`, `cheese: extra`, `sugar: 2`, `no: [pickles]` or `sauces: [ranch]`."""
        if value is None:
            return
        if depth > MAX_DEPTH:
            raise UnreadableCartError(f"the modifier {name!r:.60} is nested over {MAX_DEPTH} levels deep")
        if isinstance(value, bool):
            if value or not get_action(re.split("[ _-]", name)[0]):  # `extra_cheese: false` asks for nothing
                yield self._read_item({"name": name, "action": "add" if value else "no"}, depth)
        elif isinstance(value, int | float):
            yield self._read_item({"name": name, "quantity": value}, depth)
        elif isinstance(value, str) and get_action(value) and value.lower() not in ("regular", "normal"):
            yield self._read_item({"name": name, "action": value}, depth)
        elif get_key_action(normalize_key(name)):
            yield from self._read_modifiers(value, depth, normalize_key(name))
        else:
            yield from (
                replace(cart_item, groups=[name]) for cart_item in self._read_modifiers(value, depth, "")
            )


def _may_contain_items(value: Any) -> bool:
    return value is None or _is_container(parse_embedded_json(value))


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list)


def _format_value(value: Any) -> str:
    return format_json(value, 120)
