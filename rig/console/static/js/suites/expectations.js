// The form's controls for expectations, including `order`.
"use strict";

const DEFAULT_VALUES = { lines: [], truth: true, order: [""], behaviour: "refuse" };

function getValueType(kind) {
  const types = { says_any: "lines", says_all: "lines", stays_silent: "truth", hangs_up: "truth", transfers: "truth", calls_tool: "tool", never_calls_tool: "tool" };
  return types[kind] ?? (kind.endsWith("_ms") ? "ms" : ["order", "matcher", "behaviour"].includes(kind) ? kind : "text");
}

/** `name` has the add button's `label`, and optionally its `ariaLabel` and a `title` for the list. */
function renderExpectations(list, name) {
  const rows = list.items.map((item) => {
    const expanded = item.withTransform((value) => (isObject(value) ? value : { matcher: value }), (value) => {
      const [first, second] = Object.keys(value);
      return !first ? undefined : first === "matcher" && !second && typeof value.matcher === "string" && value.matcher ? value.matcher : value;
    });
    return renderGroup("div.lines", item, Object.keys(expanded.get()).map((kind) => renderExpectation(expanded, kind, isObject(item.get()) ? expanded.key(kind) : item.key(kind, kind))));
  });
  const content = name.title && rows.length ? createElement("div.lines.nested", {}, createElement("span.label", {}, name.title), rows) : rows;
  return renderGroup("div.lines", list, content, renderAddButton(name.label, () => list.push({ says: "" }), name.ariaLabel));
}

function renderExpectation(item, kind, binding) {
  const available = choices.expectations.filter((entry) => entry.kind === kind || !item.findKey(entry.kind));
  const choice = available.find((entry) => entry.kind === kind);
  const change = (next) => item.replace(kind, next, getValueType(next) === getValueType(kind) && choice ? binding.get() : (DEFAULT_VALUES[getValueType(next)] ?? ""));
  const [label, compactLayout] = [choice?.label ?? kind, { hideLabel: true, keepEmpty: true }];
  const value = {
    text: () => renderTextField(label, binding, { ...compactLayout, placeholder: choice?.hint }),
    lines: () => renderListField(label, binding, "\n", { ...compactLayout, lines: true, placeholder: "One phrase on each line" }),
    ms: () => renderNumberField(label, binding, { ...compactLayout, unit: "ms", size: "measure", hint: choice?.hint }),
    truth: () => renderSelect(label, binding, [[true, "Yes"], [false, "No"]], compactLayout),
    behaviour: () => renderSelect(label, binding, choices.behaviours, compactLayout),
    tool: () => renderTextField(label, binding.key("name", "name"), { ...compactLayout, placeholder: "The stub's name" }),
    order: () => createElement("span.dim.grows.beside", {}, "The cart holds just these items."),
    matcher: () => (Array.isArray(binding.get()) ? renderListField(label, binding, ", ", compactLayout) : renderSelect(label, binding, choices.matchers.map((name) => [name, name]), { ...compactLayout, hint: !choices.matchers.length && "This suite has no matcher yet." })),
  }[getValueType(kind)]();
  const kinds = available.filter((entry) => entry.kind !== "matcher" || initialState.kind !== "matchers").map((entry) => [entry.kind, entry.label, entry.group]);
  return [
    createElement("div.line", {}, renderChooser("Kind of expectation", kind, kinds, change, { size: "kind" }), value, renderIconButton(`Remove the expectation “${label}”`, "x", () => item.replace(kind))),
    getValueType(kind) === "tool" && renderHiddenSettings(binding, ["name"]),
    kind === "order" && renderOrder(binding),
  ];
}

function renderOrder(binding) {
  const items = binding.key("items", "items");
  const sources = { state: "The state's name", tool: "The stub's name", url: "https://…/cart/{{ call_id }}" };
  const source = binding.findKey(...Object.keys(sources));
  const changeSource = (next) => {
    if (source) binding.key(source).set(undefined);
    if (next) binding.key(next, "items").set("");
  };
  return renderGroup("div.lines.order", binding,
    items.items.map((item, index) => renderOrderLine(item, `item ${index + 1}`, item.findKey("item", "name") ?? "item", true)),
    !items.items.length && createElement("p.dim", {}, "No items: the cart must be empty."),
    renderAddButton("Add an item", () => items.push("")),
    createElement("div.line", {},
      renderChooser("Where the cart is", source, [["state", "In a state of the stubs"], ["tool", "In a call of a stub"], ["url", "At a URL"]], changeSource, { blank: "Where the stubs keep it", hideLabel: false }),
      source && renderTextField(humanize(source), binding.key(source), { keepEmpty: true, placeholder: sources[source] })),
    renderHiddenSettings(binding, ["items", ...Object.keys(sources)]));
}

/** Renders an item, or a modifier at any depth. `nameKey` is the setting that holds its name. */
function renderOrderLine(binding, title, nameKey, isItem) {
  const bindSetting = (name) => binding.key(name, nameKey);
  const modifiers = bindSetting("modifiers").optional;
  const quantity = (isItem && binding.findKey("quantity", "qty")) || "quantity";
  return renderGroup("div.lines.order-line", binding,
    createElement("div.line", {},
      renderNumberField(`Quantity of ${title}`, bindSetting(quantity), { hideLabel: true, placeholder: "1", unit: "qty", size: "quantity" }),
      !isItem && renderSelect(`Action of ${title}`, bindSetting("action"), choices.actions, { hideLabel: true, blank: "As named", size: "action" }),
      renderTextField(`Name of ${title}`, bindSetting(nameKey), { hideLabel: true, keepEmpty: true, placeholder: isItem ? "Item, such as cheeseburger" : "Modifier" }),
      !isItem && renderTextField(`Group of ${title}`, bindSetting("group"), { hideLabel: true, placeholder: "Any group", size: "of-group" }),
      renderAddButton("Modifier", () => modifiers.push(""), `Add a modifier to ${title}`),
      renderIconButton(`Remove ${title}`, "x", () => binding.set(undefined))),
    renderHiddenSettings(binding, [nameKey, quantity, "modifiers", ...(isItem ? [] : ["action", "group"])]),
    modifiers.items.length > 0 && createElement("div.lines.nested", {}, modifiers.items.map((entry, index) => renderOrderLine(entry, `modifier ${title.split(" ")[1]}.${index + 1}`, "name", false))));
}
