// Keyboard shortcuts for every canvas operation.

import { getElement, isTextInput } from "/static/dom.js";
import { nudgeObject, rotateObject } from "./pose.js";

const ARROW_KEYS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const ROTATION_KEYS = { a: [1, 0, 0], d: [-1, 0, 0], w: [0, -1, 0], s: [0, 1, 0], q: [0, 0, 1], e: [0, 0, -1] };
const BUTTON_KEYS = { delete: "delete", backspace: "delete", "]": "forward", "[": "backward" };

export function mountKeyboard(store) {
  const createClickAction = (id) => () => getElement(id).click();

  let lastFocused = null;
  document.addEventListener("focusin", ({ target }) => (lastFocused = target));

  /** Return whether `target` receives keys only because a server response disabled or hid the input being typed in. */
  const isTypingInterrupted = (target) =>
    target === document.body &&
    isTextInput(lastFocused) &&
    (lastFocused.matches(":disabled") || !lastFocused.checkVisibility());

  function selectNext(offset) {
    const { objects } = store;
    const index = objects.findIndex(({ id }) => id === store.state.selected);
    store.setPersistentState({
      selected: objects.at(index >= 0 ? (index + offset) % objects.length : Math.min(offset, 0))?.id,
    });
    (document.querySelector(".box.selected:not([hidden])") ?? getElement("stage")).focus();
  }

  function resolveAction(event, key) {
    const { target } = event;
    if (getElement("turntable-dialog").open) return;
    if (event.ctrlKey || event.metaKey) {
      if (key === "enter" || key === "s") return createClickAction(key === "s" ? "save-layout" : "generate");
      // Use the input's native undo for uncommitted text.
      if (target.matches("form input") || (target.matches("input:not([type=range])") && store.state.draft)) return;
      return {
        z: createClickAction(event.shiftKey ? "redo" : "undo"),
        y: createClickAction("redo"),
        d: createClickAction("duplicate"),
      }[key];
    }
    if (event.altKey) return;
    if (key === "escape")
      return getElement("cancel").disabled
        ? () => (getElement("stage").focus(), store.setPersistentState({ selected: null }))
        : createClickAction("cancel");
    if (key === "enter" && target.id === "caption") return () => getElement("stage").focus();
    if (target.matches("input:not([type=checkbox]), select") || isTypingInterrupted(target)) return;
    if (key === "n") return createClickAction("add");
    if (key === "j" || key === "k") return () => selectNext(key === "j" ? 1 : -1);
    const { selectedObject: object } = store;
    if (!object) return;
    if (key in BUTTON_KEYS) return createClickAction(BUTTON_KEYS[key]);
    if (key === "enter" && target.closest("#stage")) return () => getElement("caption").select();
    if (key in ROTATION_KEYS)
      return () =>
        store.previewObjectChange(
          object.id,
          rotateObject(
            object,
            ROTATION_KEYS[key].map((sign) => sign * (event.shiftKey ? 45 : 5)),
          ),
        );
    if (key in ARROW_KEYS)
      return () => store.previewObjectChange(object.id, nudgeObject(object, ARROW_KEYS[key], event.shiftKey));
  }

  let pendingMergeKey = null;
  document.addEventListener("keydown", (event) => {
    const action = resolveAction(event, event.key?.toLowerCase());
    if (!action) return;
    event.preventDefault();
    action();
    const operation = event.key.startsWith("Arrow") ? (event.shiftKey ? "resize" : "move") : "rotate";
    pendingMergeKey = store.state.draft && !event.target.matches("input") && `${store.state.selected}/${operation}`;
  });
  // Commit on key release, so that auto-repeat produces one image. Repeated taps share one undo step.
  document.addEventListener("keyup", () => {
    if (pendingMergeKey) store.commit(store.scene, pendingMergeKey);
    pendingMergeKey = null;
  });
}
