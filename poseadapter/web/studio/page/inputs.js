// Two-way binding between the panel's inputs and the scene.

import { getElement } from "/static/dom.js";
import { withObject } from "./scene.js";

/** Bind input `id` to the scene. Changes are previewed during input, and committed as one undo step when it ends. */
export function bindInput(store, id, readValue, writeValue) {
  const input = getElement(id);
  const key = input.type === "checkbox" ? "checked" : "value";
  input.oninput = () => store.previewScene(input.validity.badInput ? store.scene : writeValue(input[key], store.scene));
  let mergeKey = null; // repeated arrow keys share one undo step
  input.onkeydown = input.onpointerdown = (event) =>
    (mergeKey = event.key?.startsWith("Arrow") ? `${store.state.selected}/${id}` : null);
  input.onchange = () => store.commit(store.scene, mergeKey);
  input.onblur = () => store.commit();
  store.addEventListener("change", () => {
    const value = readValue(store.scene) ?? "";
    const isTyping = store.state.draft && input === document.activeElement;
    if (!isTyping && (input[key] !== (key === "value" ? String(value) : Boolean(value)) || input.validity.badInput))
      input[key] = value;
  });
}

/** Bind input `id` to the selected object. Both callbacks receive the displayed object, with its projection. */
export function bindObjectInput(store, id, readValue, getChanges) {
  const writeValue = (value, scene) =>
    store.selectedObject ? withObject(scene, store.selectedObject.id, getChanges(value, store.selectedObject)) : scene;
  bindInput(store, id, () => store.selectedObject && readValue(store.selectedObject), writeValue);
}
