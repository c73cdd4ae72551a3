// The status area: progress, errors and the control mode.

import { getElement, createElement } from "/static/dom.js";
import { isImageUpToDate, isAnnotatingPhoto, is3d } from "./scene.js";

const PHOTO_HINT =
  "The boxes say what the photo shows. Draw them, find them or open its layout, then press Edit image.";
const EDIT_HINT = "Editing: move, turn, add or delete objects. The rest of the image stays as it is.";
const PLAN_HINT = "In the plan view, drag an object, its red knob, the camera or the camera's target.";
const HINT = "Drag on the canvas to add an object. Select one, and turn it with its dial.";

export function mountStatus(store) {
  function getStatusMessage() {
    const { notice, busy, validation, scene } = store.state;
    const sceneProblem = store.problems.find(({ object }) => !object);
    const label = sceneProblem?.key && getElement(sceneProblem.key)?.labels?.[0]?.firstChild.textContent.trim();
    if (notice) return notice;
    if (sceneProblem)
      return { text: label ? `${label}: ${sceneProblem.message}` : sceneProblem.message, isError: true };
    if (store.problems.length) return { text: "Fix the marked objects.", isError: true };
    if (!validation.size) return { text: "Loading the model. You can pose the scene meanwhile." };
    return {
      text:
        (busy.task ?? busy.image)?.statusText ??
        (isAnnotatingPhoto(scene) ? PHOTO_HINT : scene.source ? EDIT_HINT : is3d(scene) ? PLAN_HINT : HINT),
    };
  }

  store.addEventListener("change", () => {
    const { busy, validation, draft, scene } = store.state;
    const { text, isError = false } = getStatusMessage();
    if (getElement("status").textContent !== text) getElement("status").textContent = text;
    getElement("status").classList.toggle("error", isError);
    const job = busy.task ?? busy.image;
    getElement("progress").hidden = getElement("cancel").disabled = !job;
    if (job?.progress) getElement("progress").value = job.progress;
    else getElement("progress").removeAttribute("value");
    getElement("stale").hidden = !scene.image || Boolean(draft || busy.image) || isImageUpToDate(scene);
    getElement("no-guide").hidden = !store.state.hasNoGuide;
    getElement("control").textContent = validation.control ? `Controlled by ${validation.control}.` : "";
    if (getElement("notes").renderedNotes !== validation.notes) {
      getElement("notes").replaceChildren(...validation.notes.map((note) => createElement("li", {}, note)));
      getElement("notes").renderedNotes = validation.notes;
    }
    document.body.ariaBusy = Object.values(busy).some(Boolean);
  });
}
