// The controls of the editor's form. Each edits a Binding.
"use strict";

const choices = initialState.choices;
const renderIcon = (name) => document.querySelector("#icons").content.querySelector(`[data-icon="${name}"] svg`).cloneNode(true);
const humanize = (name) => String(name).replace(/[_-]/g, " ").replace(/^./, (first) => first.toUpperCase());
const parseNumber = (text) => (/^-?\d{1,15}(\.\d+)?$/.test(text.trim()) ? Number(text) : text);

/** `hideLabel` hides the label visually, and keeps it for screen readers. */
function renderField(label, control, { hint, hideLabel, unit, size = "" } = {}) {
  if (hideLabel) control.ariaLabel = label;
  const input = unit ? createElement("span.with-unit", {}, control, createElement("span", { ariaHidden: "true" }, unit)) : control;
  return createElement(`label.field${size && "."}${size}`, {}, !hideLabel && createElement("span", {}, label), input, hint && createElement("small", {}, hint));
}

/** Clearing the field removes its setting, unless `keepEmpty`. A nested value is read-only: it is edited as YAML. */
function renderTextField(label, binding, { parse = (input) => input, keepEmpty, lines, placeholder = "", inputMode = "text", ...layout } = {}) {
  const value = binding.get() ?? "";
  const isNested = typeof value === "object";
  const control = createElement(lines || String(value).includes("\n") ? "textarea" : "input", { placeholder, inputMode, getPath: binding.getPath });
  Object.assign(control, { value: isNested ? JSON.stringify(value) : value, readOnly: isNested, rows: 1 });
  control.addEventListener("input", () => binding.set(control.value || keepEmpty ? parse(control.value) : undefined));
  return renderField(label, control, isNested ? { ...layout, hint: "Change this in the YAML." } : layout);
}

const renderNumberField = (label, binding, options) => renderTextField(label, binding, { parse: parseNumber, inputMode: "decimal", size: "small", ...options });

/** Edits a list as text joined by `separator`. A list that would not round-trip is read-only. */
function renderListField(label, binding, separator, options) {
  const read = (value) => (toArray(value).some((item) => typeof item === "object" || String(item).includes(separator.trim() || separator)) ? toArray(value) : toArray(value).join(separator));
  const write = (input) => input?.split(separator.trim() || separator).map((item) => item.trim()).filter(Boolean);
  return renderTextField(label, binding.withTransform(read, write), options);
}

/** `options` are values, or [value, label, group]. The current value is added if it is not among them. */
function renderSelect(label, binding, options, { blank, rerender, ...layout } = {}) {
  const entries = [...(blank ? [[undefined, blank]] : []), ...options.map((item) => (Array.isArray(item) ? item : [item, humanize(item)]))];
  if (!entries.some(([value]) => value === binding.get())) entries.unshift([binding.get(), binding.get() === "" ? "Choose…" : String(binding.get())]);
  const control = createElement("select", { getPath: binding.getPath });
  for (const [value, name, group] of entries) {
    if (group && control.lastElementChild?.label !== group) control.append(createElement("optgroup", { label: group }));
    (group ? control.lastElementChild : control).append(createElement("option", { selected: value === binding.get() }, name));
  }
  control.addEventListener("change", () => {
    const change = () => binding.set(entries[control.selectedIndex][0]);
    if (rerender) Form.change(change);
    else change();
  });
  return renderField(label, control, layout);
}

/** A select that changes the structure of the value, and rerenders the form. */
const renderChooser = (label, selected, options, onChange, layout) => renderSelect(label, new Binding(() => selected, onChange, () => []), options, { rerender: true, hideLabel: true, ...layout });

const renderAddButton = (label, add, name) => createElement("button.quiet.adds", { type: "button", ariaLabel: name ?? null, onclick: () => Form.change(add, { focusNew: true }) }, renderIcon("plus"), createElement("span", {}, label));
const renderIconButton = (label, iconName, change, properties) => createElement("button.quiet", { type: "button", ariaLabel: label, title: label, onclick: () => Form.change(change), ...properties }, renderIcon(iconName));

/** A container that shows the validation errors under its path that match none of its fields. */
function renderGroup(tag, binding, ...children) {
  const element = createElement(tag, { getPath: binding.getPath, tabIndex: -1 }, children);
  element.dataset.group = "";
  return element;
}

const renderCard = (title, aside, ...children) => createElement("section.card", { ariaLabel: title }, createElement("header", {}, createElement("h2", {}, title), aside), createElement("div.stack.padded", {}, children));

/** Lists the settings that the form preserves but has no control for. */
function renderHiddenSettings(binding, visibleKeys) {
  const names = Object.keys(isObject(binding.get()) ? binding.get() : {}).filter((name) => !visibleKeys.includes(name));
  return names.length > 0 && createElement("p.others.dim", {}, "In the YAML: ", names.map((name) => [createElement("span.chip", {}, name), " "]));
}

/** Edits an object as rows of name and value. */
function renderKeyValueList(binding, noun) {
  const rows = Object.entries(isObject(binding.get()) ? binding.get() : {});
  const write = () => binding.set(Object.fromEntries(rows));
  const lines = rows.map((row, index) => {
    const bindCell = (column, getPath) => new Binding(() => row[column], (value) => ((row[column] = value), write()), getPath);
    const name = renderTextField(`Name of ${noun} ${index + 1}`, bindCell(0, () => []), { hideLabel: true, keepEmpty: true, placeholder: "name" });
    const value = renderTextField(`Value of ${noun} ${index + 1}`, bindCell(1, () => [...binding.getPath(), row[0]]), { hideLabel: true, keepEmpty: true, placeholder: "value" });
    return createElement("div.line.pair", {}, name, value, renderIconButton(`Remove ${noun} ${index + 1}`, "x", () => (rows.splice(index, 1), write())));
  });
  const validateNames = () => rows.forEach(([name], index) => {
    const errorMessage = !name.trim() ? `Name this ${noun}, or remove it.` : rows.findIndex(([otherName]) => otherName === name) < index ? "That name is taken." : "";
    lines[index].querySelector("input").setCustomValidity(errorMessage);
  });
  validateNames();
  return createElement("div.lines", { oninput: validateNames }, lines, renderAddButton(`Add a ${noun}`, () => (rows.push(["", ""]), write())));
}
