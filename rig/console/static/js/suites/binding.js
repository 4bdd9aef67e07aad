// Two-way bindings to paths in the edited value. A field changes only its own path, so other settings survive.
"use strict";

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const toArray = (value) => (Array.isArray(value) ? value : value === undefined || value === "" ? [] : [value]);
const omitKey = (object, name) => Object.fromEntries(Object.entries(object).filter(([key]) => key !== name));

class Binding {
  /** Setting undefined removes the value. `getPath` returns the key path that the server uses in validation errors. */
  constructor(get, set, getPath) {
    Object.assign(this, { get, set, getPath });
  }

  /** `shorthandKey` is the setting that a scalar stands for, as `persona: TEXT` stands for `goal`. */
  key(name, shorthandKey) {
    const getObject = () => (isObject(this.get()) ? this.get() : shorthandKey && this.get() !== undefined ? { [shorthandKey]: this.get() } : {});
    const isShorthand = () => name === shorthandKey && !isObject(this.get());
    return new Binding(
      () => (Object.hasOwn(getObject(), name) ? getObject()[name] : undefined),
      (value) => this.set(isShorthand() ? value : value === undefined ? omitKey(getObject(), name) : { ...getObject(), [name]: value }),
      () => (isShorthand() ? this.getPath() : [...this.getPath(), name]),
    );
  }

  /** A single item is treated as a list of one. */
  get items() {
    return toArray(this.get()).map((_, index) => new Binding(
      () => toArray(this.get())[index],
      (value) => this.set(isObject(this.get()) && isObject(value) ? value : toArray(this.get()).toSpliced(index, 1, ...(value === undefined ? [] : [value]))),
      () => (Array.isArray(this.get()) ? [...this.getPath(), index] : this.getPath()),
    ));
  }

  push(value) {
    this.set([...toArray(this.get()), value]);
  }

  swap(firstIndex, secondIndex) {
    const list = toArray(this.get());
    this.set(list.with(firstIndex, list[secondIndex]).with(secondIndex, list[firstIndex]));
  }

  /** Replaces the setting `oldName` with `name`, at the same position. Either may be undefined. */
  replace(oldName, name, value) {
    const entries = Object.entries(isObject(this.get()) ? this.get() : {});
    const index = entries.findIndex(([key]) => key === oldName);
    this.set(Object.fromEntries(entries.toSpliced(index < 0 ? entries.length : index, index < 0 ? 0 : 1, ...(name ? [[name, value]] : []))));
  }

  /** Returns the first of `names` that is set. */
  findKey(...names) {
    return names.find((name) => this.key(name).get() !== undefined);
  }

  /** Returns a binding to the same path that converts with `read` and `write`. */
  withTransform(read, write) {
    return new Binding(() => read(this.get()), (value) => this.set(write(value)), this.getPath);
  }

  /** A binding that removes the value when it becomes empty. */
  get optional() {
    return this.withTransform((value) => value, (value) => (typeof value === "object" && !Object.keys(value).length ? undefined : value));
  }
}
