// Renders a lint result as highlights behind the editor's text, and as a list beside it.
"use strict";

class PromptMarks {
  #text = "";
  #spans = [];

  constructor(editor, backdrop, list) {
    Object.assign(this, { editor, backdrop, list });
    editor.addEventListener("scroll", () => (backdrop.scrollTop = editor.scrollTop));
    for (const event of ["click", "keyup"]) editor.addEventListener(event, () => this.#selectItemAtCaret());
  }

  /** `lint` must be the result for the editor's current text. */
  show(lint) {
    this.#text = this.editor.value;
    const utf16Offsets = [0]; // the server counts code points, and a textarea counts UTF-16 units
    for (const character of this.#text) utf16Offsets.push(utf16Offsets.at(-1) + character.length);
    this.#spans = [];
    const items = lint.highlights.map((mark) => {
      const item = this.#createItem(mark.axis, mark);
      item.dataset.axis = mark.axis;
      for (const part of [mark, mark.other].filter(Boolean)) {
        const span = { start: utf16Offsets[part.start], end: utf16Offsets[part.end], isOther: part !== mark, item };
        const button = this.#createElement("button", "quiet", `${part.line}: ${part.text}`);
        button.addEventListener("click", () => this.#moveCaretTo(span));
        item.lastChild.before(button);
        this.#spans.push(span);
      }
      return item;
    });
    items.push(...lint.missing.map((rule) => this.#createItem("missing", rule)));
    const notes = [...(items.length ? [] : ["Nothing found."]), ...lint.notes];
    this.list.replaceChildren(...items, ...notes.map((note) => this.#createElement("li", "dim", note)));
    this.#renderHighlights();
  }

  /** Shows `message` instead of a result. */
  showMessage(message) {
    this.#spans = [];
    this.list.replaceChildren(this.#createElement("li", "dim", message));
    this.#renderHighlights();
  }

  /** Until the next result, highlights move with their text. Those that overlap the edit are removed. */
  shiftHighlights() {
    const [oldText, newText] = [this.#text, this.editor.value];
    const minLength = Math.min(oldText.length, newText.length);
    let [prefixLength, suffixLength] = [0, 0];
    while (prefixLength < minLength && oldText[prefixLength] === newText[prefixLength]) prefixLength++;
    while (suffixLength < minLength - prefixLength && oldText.at(-1 - suffixLength) === newText.at(-1 - suffixLength)) suffixLength++;
    this.#spans = this.#spans.filter((span) => span.end <= prefixLength || span.start >= oldText.length - suffixLength);
    for (const span of this.#spans.filter(({ end }) => end > prefixLength)) {
      span.start += newText.length - oldText.length;
      span.end += newText.length - oldText.length;
    }
    this.#text = newText;
    this.#renderHighlights();
  }

  #createElement(tag, className, textContent) {
    return Object.assign(document.createElement(tag), { className, textContent });
  }

  #createItem(badge, { message, suggestion }) {
    const item = document.createElement("li");
    item.append(this.#createElement("span", "badge", badge), this.#createElement("p", "", message), this.#createElement("p", "dim", suggestion));
    return item;
  }

  #renderHighlights() {
    const text = `${this.editor.value}\n`;
    const boundaries = [...new Set([0, text.length, ...this.#spans.flatMap((span) => [span.start, span.end])])].sort((a, b) => a - b);
    const getPriority = (span) => 2 * span.item.classList.contains("chosen") + !span.isOther;
    const nodes = boundaries.slice(1).map((end, n) => {
      const covering = this.#spans.filter((span) => span.start < end && end <= span.end).sort((a, b) => getPriority(b) - getPriority(a));
      if (!covering.length) return text.slice(boundaries[n], end);
      const element = this.#createElement("mark", covering[0].item.className, text.slice(boundaries[n], end));
      element.classList.toggle("other", covering[0].isOther);
      element.dataset.axis = covering[0].item.dataset.axis;
      for (const span of covering) if (span.start === boundaries[n]) span.element = element;
      return element;
    });
    this.backdrop.replaceChildren(...nodes);
    this.backdrop.scrollTop = this.editor.scrollTop;
  }

  #selectItem(item) {
    for (const child of this.list.children) child.classList.toggle("chosen", child === item);
    this.#renderHighlights();
  }

  #selectItemAtCaret() {
    const caretOffset = this.editor.selectionStart;
    const item = this.#spans.find((span) => span.start <= caretOffset && caretOffset <= span.end)?.item;
    if (item === (this.list.querySelector(".chosen") ?? undefined)) return;
    this.#selectItem(item);
    if (item) this.list.scrollTop += item.getBoundingClientRect().top - this.list.getBoundingClientRect().top;
  }

  #moveCaretTo(span) {
    if (!this.#spans.includes(span)) return;
    this.#selectItem(span.item);
    this.editor.setSelectionRange(span.start, span.start);
    this.editor.focus();
    this.editor.scrollTop = span.element.offsetTop - this.editor.clientHeight / 3;
  }
}
