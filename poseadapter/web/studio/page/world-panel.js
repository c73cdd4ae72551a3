// The side panel's inputs for a 3D scene: the selected object's pose and size, and the camera.

import { getElement, syncChildren } from "/static/dom.js";
import { roundToDigits, wrapRotation } from "/static/geometry.js";
import { bindInput, bindObjectInput } from "./inputs.js";
import { UNIT_SIZE } from "./pose.js";
import { is3d, withCamera, withObject } from "./scene.js";

const formatNumber = (value) => (value === undefined ? undefined : roundToDigits(value));
const withComponent = (vector, axis, text) => (text ? vector.with(axis, Number(text)) : vector);

/** Return `scene` with object `id` looking at the camera, at the object whose ID is `targetId`, or at nothing. */
function withLookAt(scene, { id, heading = 0 }, targetId) {
  if (!targetId) return withObject(scene, id, { look_at: undefined, heading: roundToDigits(heading) });
  const { objects } = scene.layout;
  let name = targetId === "camera" ? targetId : objects.find((object) => object.id === targetId).name;
  for (let number = 1; !name; number++)
    if (!objects.some((object) => object.name === `object-${number}`)) name = `object-${number}`;
  return withObject(withObject(scene, targetId, { name }), id, { look_at: name, heading: undefined });
}

export function mountWorldPanel(store) {
  ["x", "y", "z"].forEach((name, axis) => {
    bindObjectInput(
      store,
      `position-${name}`,
      ({ position }) => formatNumber(position?.[axis]),
      (text, { position }) => ({ position: withComponent(position, axis, text) }),
    );
    bindObjectInput(
      store,
      `size-${name}`,
      ({ size }) => formatNumber(size?.[axis]),
      (text, { size = UNIT_SIZE }) => ({ size: text ? withComponent(size, axis, text) : undefined }),
    );
    for (const [prefix, source, key] of [
      ["camera", "position", "position"],
      ["target", "target", "look_at"],
    ]) {
      bindInput(
        store,
        `${prefix}-${name}`,
        () => formatNumber(store.displayedCamera[source]?.[axis]),
        (text, scene) => withCamera(scene, { [key]: withComponent(store.displayedCamera[source], axis, text) }),
      );
    }
  });
  for (const key of ["heading", "pitch", "roll"]) {
    bindObjectInput(
      store,
      key,
      (object) => roundToDigits(object[key] ?? 0, 1),
      (text) => (text ? { [key]: wrapRotation(Number(text)), ...(key === "heading" && { look_at: undefined }) } : {}),
    );
  }
  bindInput(
    store,
    "fov",
    () => store.displayedCamera.fov && roundToDigits(store.displayedCamera.fov, 1),
    (text, scene) => withCamera(scene, { fov: text ? Number(text) : undefined }),
  );

  store.addEventListener("change", () => {
    const { scene, objects, selectedObject } = store;
    getElement("camera").hidden = !is3d(scene);
    getElement("camera-inputs").disabled = Boolean(scene.source); // an edit keeps the rest of the image
    const has3dPose = Boolean(selectedObject ? selectedObject.position : is3d(scene));
    getElement("world-pose").hidden = !has3dPose;
    for (const node of document.querySelectorAll(".image-pose")) node.hidden = has3dPose;
    const targets = objects.filter(({ id, position }) => position && id !== selectedObject?.id);
    const updateOption = (option, { id, caption }) => Object.assign(option, { value: id, textContent: caption });
    syncChildren(getElement("look-at-objects"), targets, () => new Option(), updateOption);
  });
  // This binding is added last, so that it updates after the options.
  bindInput(
    store,
    "look-at",
    () => {
      const target = store.selectedObject?.look_at;
      if (Array.isArray(target)) return "point";
      return target && (store.objects.find(({ name }) => name === target)?.id ?? target);
    },
    (targetId, scene) => withLookAt(scene, store.selectedObject, targetId),
  );
}
