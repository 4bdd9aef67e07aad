// The form of a scenario, of a matcher and of a context.
"use strict";

const ACTIONS = { say: "Say", audio: "Play a clip", dtmf: "Press keys", silence_ms: "Stay silent", sound: "Make a sound", side_talk: "Talk to someone else", hold_music_ms: "Play hold music" };
const TIMINGS = { interrupt_after_ms: "Interrupting the reply", backchannel_after_ms: "As a backchannel", interrupt_tool_after_ms: "Interrupting a tool" };
const getDefaultValue = (action) => ({ silence_ms: 3000, hold_music_ms: 10000, sound: choices.sounds[0] })[action] ?? "";

function renderTurn(binding, index, turns) {
  const [action, timing] = [binding.findKey(...Object.keys(ACTIONS)), binding.findKey(...Object.keys(TIMINGS))];
  const [name, value, compactLayout] = [`turn ${index + 1}`, binding.key(action), { hideLabel: true, keepEmpty: true }];
  const control = {
    say: () => renderTextField(`Words of ${name}`, value, { ...compactLayout, lines: true, placeholder: "What the caller says" }),
    audio: () => renderTextField(`Clip of ${name}`, value, { ...compactLayout, placeholder: "clips/order.wav, from the suite's folder" }),
    dtmf: () => renderTextField(`Keys of ${name}`, value, { ...compactLayout, placeholder: "1234#", inputMode: "tel" }),
    silence_ms: () => renderNumberField(`Silence of ${name}`, value, { ...compactLayout, unit: "ms", size: "measure" }),
    side_talk: () => renderTextField(`Side talk of ${name}`, value, { ...compactLayout, lines: true, placeholder: "What the caller says to someone else" }),
    hold_music_ms: () => renderNumberField(`Hold music of ${name}`, value, { ...compactLayout, unit: "ms", size: "measure" }),
    sound: () => renderSelect(`Sound of ${name}`, value, choices.sounds, compactLayout),
  }[action]?.();
  const changeAction = (next) => {
    binding.replace(action, next, getDefaultValue(next));
    if (["silence_ms", "side_talk", "hold_music_ms"].includes(next)) binding.replace(timing);
    if (next === "sound") changeTiming("backchannel_after_ms");
  };
  const changeTiming = (next) => binding.replace(timing, next, binding.key(timing).get() ?? 600);
  const renderMoveButton = (offset, label) => {
    const move = () => Form.change(() => turns.swap(index, index + offset), { focusLabel: `Move turn ${index + offset + 1} ${label}` });
    const button = renderIconButton(`Move ${name} ${label}`, "chevron-down", null, { onclick: move, disabled: index + offset < 0 || index + offset >= toArray(turns.get()).length });
    button.classList.add(label);
    return button;
  };
  return createElement("li.turn", {}, createElement("span.ordinal", { ariaHidden: "true" }, index + 1), renderGroup("div.lines", binding,
    createElement("div.line.turn-head", {},
      renderChooser(`Action of ${name}`, action ?? "", Object.entries(ACTIONS), changeAction, { size: "snugly" }),
      (!["silence_ms", "hold_music_ms"].includes(action) || timing) && renderChooser(`Timing of ${name}`, timing, Object.entries(TIMINGS), changeTiming, { blank: index ? "After the reply" : "After any greeting", size: "snugly" }),
      timing && renderNumberField(`Offset of ${name}`, binding.key(timing), { ...compactLayout, unit: "ms in" }),
      createElement("span.tools", {}, renderMoveButton(-1, "up"), renderMoveButton(1, "down"), renderIconButton(`Remove ${name}`, "trash-2", () => binding.set(undefined)))),
    control,
    renderHiddenSettings(binding, [action, timing, "expect"]),
    renderExpectations(binding.key("expect").optional, { title: "The agent's reply", label: "Expect of the reply", ariaLabel: `Expect of the reply to ${name}` })));
}

function renderTurnsCard(scenario) {
  const turns = scenario.key("turns");
  if (scenario.findKey("replay") && !turns.items.length) return renderCard("Turns", null, createElement("p.dim", {}, "The caller is a replay of a real call. Its settings are in the YAML."));
  const emptyMessage = scenario.findKey("persona", "answers") ? "The caller improvises from the start. Add turns for it to open with." : "With no turn, the caller only listens to the greeting.";
  return renderCard("Turns", createElement("span.dim", {}, "What the caller does, in order"),
    renderGroup("div.lines", turns, turns.items.length ? createElement("ol.turns", {}, turns.items.map((item, index) => renderTurn(item, index, turns))) : createElement("p.dim", {}, emptyMessage)),
    createElement("div.row.wraps.add-turn", {}, Object.entries({ say: "Words", audio: "Clip", dtmf: "Keys", silence_ms: "Silence" }).map(
      ([action, label]) => renderAddButton(label, () => turns.push({ [action]: getDefaultValue(action) }), `Add a turn: ${label.toLowerCase()}`))));
}

function renderPersonaCard(scenario) {
  const persona = scenario.key("persona");
  const bindSetting = (name) => persona.key(name, "goal");
  if (persona.get() === undefined) return renderCard("Persona", renderAddButton("Add", () => persona.set({ goal: "" }), "Add a persona"), createElement("p.dim", {}, "A language model can play the caller, after any turns."));
  const remove = () => {
    persona.set(undefined);
    if (!scenario.findKey("turns", "answers", "replay")) scenario.key("turns").set([]);
  };
  return renderCard("Persona", renderIconButton("Remove the persona", "trash-2", remove), renderGroup("div.stack", persona,
    renderTextField("Goal", bindSetting("goal"), { keepEmpty: true, lines: true, placeholder: "What the caller is ringing for", hint: !choices.hasModel && "To run, this needs an llm in the suite." }),
    createElement("div.fields", {},
      renderSelect("Temper", bindSetting("type"), choices.tempers, { blank: "Default" }),
      renderSelect("Outcome", bindSetting("outcome"), choices.outcomes, { blank: "Default" }),
      renderSelect("Difficulty", bindSetting("difficulty"), [1, 2, 3, 4, 5], { blank: "Default" }),
      renderSelect("Voice", bindSetting("gender"), ["female", "male"], { blank: "Default" })),
    renderKeyValueList(bindSetting("facts").optional, "fact")));
}

function renderNoiseCard(scenario) {
  const expandShorthand = (name) => (choices.backgrounds.includes(name) ? { background: name } : { preset: /^(off|none|null)$/i.test(name) ? "clean" : name });
  const noise = scenario.key("noise").optional.withTransform(
    (value) => (isObject(value) ? value : value === undefined ? {} : expandShorthand(value)),
    (value) => (Object.keys(value).join() === "preset" ? value.preset : value));
  const numericFields = { snr_db: ["Speech over it", "dB"], text: ["Misheard words", "0–1"], packet_loss: ["Packet loss", "0–1"], jitter_ms: ["Jitter", "ms"] };
  return renderCard("Noise", null, renderGroup("div.stack", noise,
    createElement("div.fields", {},
      renderSelect("Line", noise.key("preset"), choices.presets, { blank: "As the suite" }),
      renderSelect("Background", noise.key("background"), [...choices.backgrounds, "off"], { blank: "As the line" }),
      Object.entries(numericFields).map(([name, [label, unit]]) => renderNumberField(label, noise.key(name), { unit, size: "" }))),
    renderHiddenSettings(noise, ["preset", "background", ...Object.keys(numericFields)])));
}

/** `context` is a name, variables, or a list of both. */
function renderContextCard(scenario) {
  const context = scenario.key("context");
  const parts = context.withTransform(
    (value) => ({ names: toArray(value).filter((item) => !isObject(item)), variables: Object.assign({}, ...toArray(value).filter(isObject)) }),
    ({ names, variables }) => {
      const all = [...names, ...(Object.keys(variables).length ? [variables] : [])];
      return all.length > 1 ? all : all[0];
    });
  const names = parts.key("names");
  const selected = names.items.length ? names.items : [names.withTransform(() => undefined, toArray)];
  const options = choices.contexts.map((name) => [name, name]);
  return renderCard("Context", null, renderGroup("div.stack", context,
    selected.map((item) => renderSelect("Named context", item, options, { blank: "As the suite", rerender: true })),
    renderKeyValueList(parts.key("variables"), "variable")));
}

function renderDraftNotice(scenario) {
  const missingNames = toArray(scenario.key("draft").get()).map((reference) => String(reference).split("/").pop());
  const renderMatcherLink = (name) => createElement("a", { href: withQuery("/suite/edit", { suite: initialState.suite, kind: "matchers", new: name }) }, name);
  return missingNames.length > 0 && createElement("div.notice.warn", {}, renderIcon("info"), createElement("p", {}, "This draft is skipped in runs. Import or write what it lacks: ",
    missingNames.map((name, index) => [index > 0 && ", ", name === "an expectation" ? name : renderMatcherLink(name)]), "."),
    createElement("button", { type: "button", onclick: () => Form.change(() => scenario.replace("draft")) }, "No longer a draft"));
}

const FORM_RENDERERS = {
  scenarios: (scenario) => createElement("div.stack", {}, renderDraftNotice(scenario),
    createElement("section.card.padded.stack", { ariaLabel: "About" },
      createElement("div.about", {},
        renderTextField("Name", scenario.key("id"), { keepEmpty: true, placeholder: "change-of-mind" }),
        renderTextField("Description", scenario.key("description"), { placeholder: "What this call tests" }),
        renderListField("Tags", scenario.key("tags").optional, ", ", { placeholder: "smoke, orders" })),
      renderHiddenSettings(scenario, ["id", "description", "tags", "turns", "expect", "persona", "noise", "context", "draft"])),
    createElement("div.sides", {},
      createElement("div.stack", {}, renderTurnsCard(scenario),
        renderCard("Expectations", createElement("span.dim", {}, choices.holdsAll ? "Of the whole call, beside the suite's own" : "Of the whole call"),
          renderExpectations(scenario.key("expect").optional, { label: "Add an expectation" }))),
      createElement("div.stack", {}, renderContextCard(scenario), renderNoiseCard(scenario), renderPersonaCard(scenario)))),

  matchers: (matcher) => createElement("div.narrow", {}, renderCard("Expectations", createElement("span.dim", {}, "All of these must hold"), renderExpectations(matcher, { label: "Add an expectation" }))),

  contexts(context) {
    const known = { store: "Downtown", menu: "Its name", daypart: "breakfast", start_time: "2030-03-17T12:00:00-05:00" };
    const filterKeys = (value, areKnown) => Object.fromEntries(Object.entries(value).filter(([name]) => Object.hasOwn(known, name) === areKnown));
    const variables = context.withTransform((value) => filterKeys(value, false), (value) => ({ ...filterKeys(context.get(), true), ...value }));
    return createElement("div.stack.narrow", {},
      renderCard("Where and when", null, createElement("div.fields", {}, Object.entries(known).map(([name, placeholder]) => renderTextField(humanize(name), context.key(name), { placeholder })))),
      renderCard("Variables", createElement("span.dim", {}, "The agent gets them as custom parameters"), renderKeyValueList(variables, "variable")));
  },
};
