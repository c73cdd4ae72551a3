// The side panel's inputs for an object's proxy and photo, and for the scene's guide image.

import { getElement } from "/static/dom.js";
import { bindObjectInput } from "./inputs.js";
import { getBaseName, toReference, withReference } from "./uploads.js";

const AXES = ["+x", "-x", "+y", "-y", "+z", "-z"];
const DEFAULT_MESH_AXES = { front: "+z", up: "+y" };
const FILE_OPTION = "/file"; // the value of the option that shows a mesh file's name

export function mountFilePanel(store, files) {
  const meshFileOption = Object.assign(new Option("", FILE_OPTION), { disabled: true });
  const getMeshFile = (object) => toReference("mesh", object?.mesh);
  getElement("mesh").append(meshFileOption, ...store.config.proxies.map((name) => new Option(name, name)));
  bindObjectInput(
    store,
    "mesh",
    (object) => (getMeshFile(object) ? FILE_OPTION : object.mesh),
    (name) => ({ mesh: name || undefined }),
  );
  for (const [key, defaultAxis] of Object.entries(DEFAULT_MESH_AXES)) {
    getElement(`mesh-${key}`).append(...AXES.map((axis) => new Option(axis, axis)));
    bindObjectInput(
      store,
      `mesh-${key}`,
      (object) => getMeshFile(object)?.[key] ?? defaultAxis,
      (axis, object) => ({ mesh: { ...getMeshFile(object), [key]: axis } }),
    );
  }

  for (const key of ["mesh", "image", "guide"]) {
    const input = getElement(`${key}-file`);
    getElement(`choose-${key}`).onclick = () => input.click();
    input.onchange = () => {
      if (input.files.length) files.attachFile(key, [...input.files]);
      input.value = "";
    };
  }

  /** Show the name and the thumbnail of the image that `getEntry()` refers to, in the row of `key`. */
  function bindImageRow(key, getEntry) {
    const [thumbnail, name, remove] = ["img", "output", ".remove"].map((selector) =>
      getElement(`${key}-row`).querySelector(selector),
    );
    remove.onclick = () => store.commit(withReference(store.scene, { ...getEntry(), key }, undefined));
    thumbnail.onload = thumbnail.onerror = () => (thumbnail.hidden = !thumbnail.naturalWidth);
    store.addEventListener("serverchange", () => thumbnail.naturalWidth || thumbnail.removeAttribute("src"));
    store.addEventListener("change", () => {
      const { reference } = getEntry();
      const url = reference?.sha256 && `/api/uploads/${reference.sha256}/preview`;
      name.value = reference ? getBaseName(reference) : "none";
      remove.hidden = !reference;
      if (!url) (thumbnail.removeAttribute("src"), (thumbnail.hidden = true));
      else if (thumbnail.getAttribute("src") !== url) thumbnail.src = url;
    });
  }

  bindImageRow("image", () => ({
    id: store.state.selected,
    reference: toReference("image", store.selectedObject?.image),
  }));
  bindImageRow("guide", () => ({ reference: store.scene.settings.guide }));

  store.addEventListener("change", () => {
    const meshFile = getMeshFile(store.selectedObject);
    meshFileOption.hidden = getElement("mesh-axes").hidden = !meshFile;
    meshFileOption.textContent = meshFile ? getBaseName(meshFile) : "";
  });
}
