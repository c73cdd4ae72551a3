// The side panel: the selected object's properties, the object list and the scene settings.

import { getElement, createElement, syncChildren } from "/static/dom.js";
import { clamp, resizeBox, roundToDigits, getDirectionIndex, wrapAzimuth, wrapRotation } from "/static/geometry.js";
import { bindInput, bindObjectInput } from "./inputs.js";
import { DEFAULT_BOX, hasFixedSize, unsetKeys, withLayout, withSettings } from "./scene.js";

const ASPECT_RATIOS = {
  "1:1": 1,
  "4:3": 4 / 3,
  "3:2": 3 / 2,
  "16:9": 16 / 9,
  "3:4": 3 / 4,
  "2:3": 2 / 3,
  "9:16": 9 / 16,
};
const ANGLE_NORMALIZERS = { azimuth: wrapAzimuth, polar: (polar) => clamp(polar, -90, 90), rotation: wrapRotation };
const BOX_EDGES = { x0: "w", y0: "n", x1: "e", y1: "s" };
const SETTINGS = [
  "seed",
  "steps",
  "guidance_scale",
  "adapter_scale",
  "guide_strength",
  "controlnet_end",
  "max_sequence_length",
  "negative_prompt",
  "margin",
];

export function mountPanel(store) {
  const { config } = store;
  const directionNames = Object.keys(config.directions);
  const getDirectionName = (object) =>
    object?.azimuth === undefined ? "" : directionNames[getDirectionIndex(object.azimuth)];
  const getCanvasSize = () => (hasFixedSize(store.scene) ? store.scene.image?.size : store.state.validation.size) ?? [];

  const appendOptions = (id, values) => getElement(id).append(...values.map((value) => new Option(value, value)));
  appendOptions("facing", directionNames);
  appendOptions("shape", Object.keys(ASPECT_RATIOS));
  appendOptions("captions", config.captions);
  appendOptions("backgrounds", config.backgrounds);
  getElement("shape").append(createElement("option", { value: "custom", hidden: true }, "custom"));

  for (const key of ["background", "prompt"]) {
    bindInput(
      store,
      key,
      ({ layout }) => layout[key],
      (text, scene) => withLayout(scene, { [key]: text || undefined }),
    );
  }
  for (const key of SETTINGS) {
    bindInput(
      store,
      key,
      ({ settings }) => settings[key],
      (text, scene) => withSettings(scene, { [key]: text || undefined }),
    );
  }
  bindInput(
    store,
    "regions",
    ({ settings }) => settings.regions,
    (text, scene) => withSettings(scene, { regions: text ? text === "true" : undefined }),
  );
  ["width", "height"].forEach((key, side) => {
    const writeValue = (text, scene) => {
      const { width = getCanvasSize()[0], height = getCanvasSize()[1] } = scene.layout;
      return withLayout(scene, { width, height, aspect: undefined, [key]: text ? Number(text) : undefined });
    };
    bindInput(store, key, ({ layout }) => layout[key] ?? getCanvasSize()[side], writeValue);
  });
  bindInput(
    store,
    "shape",
    ({ layout: { width, height, aspect = 1 } }) => {
      const ratio = width && height ? width / height : aspect;
      return Object.keys(ASPECT_RATIOS).find((name) => Math.abs(ASPECT_RATIOS[name] - ratio) < 1e-3) ?? "custom";
    },
    (name, scene) => withLayout(scene, { aspect: ASPECT_RATIOS[name], width: undefined, height: undefined }),
  );
  getElement("shuffle").onclick = () =>
    store.commit(withSettings(store.scene, { seed: String(Math.floor(Math.random() * 1e6)) }));

  bindObjectInput(
    store,
    "caption",
    ({ caption }) => caption,
    (caption) => ({ caption, category: undefined }),
  );
  Object.entries(BOX_EDGES).forEach(([id, edge], side) => {
    bindObjectInput(
      store,
      id,
      ({ box }) => box && roundToDigits(box[side]),
      (text, { box }) => {
        const shift = text ? text - box[side] : 0;
        return { box: resizeBox(box, edge, shift, shift) };
      },
    );
  });
  bindObjectInput(
    store,
    "anywhere",
    ({ box }) => !box,
    (anywhere, object) => (anywhere ? unsetKeys(object, ["box"]) : { box: object.unsetValues?.box ?? DEFAULT_BOX }),
  );
  bindObjectInput(store, "facing", getDirectionName, (name, object) => {
    if (!name) return unsetKeys(object, Object.keys(ANGLE_NORMALIZERS));
    const { polar, rotation } = { ...(object.azimuth === undefined ? object.unsetValues : object) };
    return { azimuth: config.directions[name], polar, rotation };
  });
  for (const [key, normalizeAngle] of Object.entries(ANGLE_NORMALIZERS)) {
    const readValue = (object) => (getDirectionName(object) ? roundToDigits(object[key] ?? 0, 1) : undefined);
    const getChanges = (text, { azimuth = 0 }) => (text ? { azimuth, [key]: normalizeAngle(Number(text)) } : {});
    bindObjectInput(store, key, readValue, getChanges);
    bindObjectInput(store, `${key}-slider`, readValue, getChanges);
  }

  function createRow({ id }) {
    const parts = ["caption", "facing", "problem"].map((className) => createElement("span", { className }));
    return createElement(
      "li",
      {},
      createElement("button", { onclick: () => store.setPersistentState({ selected: id }) }, ...parts),
    );
  }

  function updateRow(row, object, index) {
    const [caption, direction, problem] = row.firstChild.children;
    row.style.setProperty("--colour", config.box_colours[index % config.box_colours.length]);
    row.firstChild.ariaPressed = object.id === store.state.selected;
    caption.textContent = object.caption;
    direction.textContent = [getDirectionName(object), object.box || object.position ? "" : "anywhere"]
      .filter(Boolean)
      .join(", ");
    problem.textContent = store.problems
      .filter((item) => item.object === object.id)
      .map(({ message }) => message)
      .join(" ");
  }

  store.addEventListener("change", () => {
    const { scene, selectedObject: object, problems, state } = store;
    syncChildren(getElement("objects"), store.displayedObjects, createRow, updateRow);
    getElement("inspector").disabled = !object;
    for (const id of Object.keys(BOX_EDGES)) getElement(id).disabled = !object?.box;
    // An edit regenerates only the changed boxes, so a new background would apply only inside them.
    for (const id of ["background", "prompt"]) getElement(id).disabled = Boolean(scene.source);
    for (const id of ["shape", "width", "height"]) getElement(id).disabled = hasFixedSize(scene);
    getElement("margin").disabled = !scene.source;
    // The collapsed section lists the values that it holds, since they apply to every image.
    const labels = [...getElement("more").querySelectorAll("label")].filter(
      ({ control: { id, name } }) => (scene.settings[name || id] ?? scene.layout[id]) !== undefined,
    );
    getElement("overrides").textContent = labels.map(({ firstChild }) => firstChild.textContent.trim()).join(", ");
    for (const id of SETTINGS) {
      getElement(id).placeholder = state.validation.settings[id] ?? "";
      getElement(id).ariaInvalid = problems.some(({ key }) => key === id);
    }
  });
}
