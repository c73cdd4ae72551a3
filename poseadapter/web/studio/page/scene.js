// A scene is the immutable unit of undo. Its keys are persisted in browser storage.
//
//   id        changes when the scene is replaced, so that stale responses can be discarded
//   layout    a layout file's content. Each object also has an `id`, and `unsetValues` that a toggle can restore
//   settings  the input values as strings, because a JavaScript number would round a 64-bit seed
//   image     the displayed image: its file `name`, `size`, and the `layout`, `settings` and `source` that produced it
//   source    the input image of an edit, with its layout
//   isPhoto   whether the image is a photo or an edit of one, which a generated image must not replace

import { translateBox } from "/static/geometry.js";
import { isDeepEqual } from "/static/state.js";
import { findPointAtHeight, roundPoint, UNIT_SIZE } from "./pose.js";

export const DEFAULT_BOX = [0.3, 0.3, 0.7, 0.7];

const createId = () => crypto.randomUUID();
const withIds = (objects = []) => objects.map((object) => ({ ...object, id: createId() }));
const getSizeFields = ({ width, height, aspect }) => ({ width, height, aspect });

export const getImageUrl = ({ name }) => `/results/${name}`;

/** Return `layout` without the object keys that exist only in the page. */
export const toFileLayout = (layout) => ({
  ...layout,
  objects: layout.objects.map(({ id, unsetValues, ...object }) => object),
});

/** Return whether the scene has a camera position, so that objects can stand on its ground plane. */
export const is3d = ({ layout }) => Boolean(layout.camera?.position);

/** Return whether the boxes only annotate a photo, in which case changing them triggers no generation. */
export const isAnnotatingPhoto = (scene) => scene.isPhoto && !scene.source;

/** Return whether the image determines the canvas size. */
export const hasFixedSize = (scene) => scene.isPhoto || Boolean(scene.source);

export function fromLayout(layout, settings) {
  return {
    id: createId(),
    layout: { ...layout, objects: withIds(layout.objects) },
    settings,
    image: null,
    source: null,
    isPhoto: false,
  };
}

export const fromImage = (image) => ({
  ...fromLayout(image.layout, image.settings),
  image,
  source: image.source,
  isPhoto: image.isPhoto,
});

/** Return the settings that carry over to another scene. A guide image shows only this one. */
export const getReusableSettings = ({ settings: { guide, ...settings } }) => settings;

/** Return a new scene with `layout`, and the canvas size and settings of `scene`. */
export const withCanvasSizeOf = (scene, layout) =>
  fromLayout({ ...layout, ...getSizeFields(scene.layout) }, getReusableSettings(scene));

/** Return `scene` with `layout` as the annotation of its photo. */
export const withPhotoLayout = (scene, layout) => ({ ...scene, layout: withCanvasSizeOf(scene, layout).layout });

export const withLayout = (scene, values) => ({ ...scene, layout: { ...scene.layout, ...values } });
export const withCamera = (scene, values) => withLayout(scene, { camera: { ...scene.layout.camera, ...values } });
export const withSettings = (scene, values) => ({ ...scene, settings: { ...scene.settings, ...values } });

/** Merge `values` into object `id`, if it exists. `undefined` unsets a value. */
export function withObject(scene, id, values) {
  return withLayout(scene, {
    objects: scene.layout.objects.map((object) => (object.id === id ? { ...object, ...values } : object)),
  });
}

/** Return the changes that unset the `keys` of `object` and keep their values in `unsetValues`. */
export function unsetKeys(object, keys) {
  const mapKeys = (getValue) => Object.fromEntries(keys.map((key) => [key, getValue(key)]));
  return { ...mapKeys(() => undefined), unsetValues: { ...object.unsetValues, ...mapKeys((key) => object[key]) } };
}

/** Return `scene` without an object. Whatever looked at it keeps its direction: the camera looks at `cameraTarget`. */
export function withoutObject(scene, { id, name, position }, cameraTarget = position) {
  const objects = scene.layout.objects
    .filter((object) => object.id !== id)
    .map((object) => (name && object.look_at === name ? { ...object, look_at: position } : object));
  const isCameraTarget = name && scene.layout.camera?.look_at === name;
  return withLayout(isCameraTarget ? withCamera(scene, { look_at: cameraTarget }) : scene, { objects });
}

export const withAddedObject = (scene, object) => withLayout(scene, { objects: [...scene.layout.objects, object] });

/** Return a new object in `box`. In a 3D scene, it stands on the ground where `camera` sees the box's bottom edge. */
export function createObject(scene, { starters, starter_size }, camera, box) {
  const { objects } = scene.layout;
  const caption = starters.find((text) => !objects.some((object) => object.caption === text)) ?? starters[0];
  box ??= translateBox(DEFAULT_BOX, 0.04 * objects.length, 0.04 * objects.length);
  if (!is3d(scene)) return { id: createId(), caption, box, azimuth: 45, polar: 15, rotation: 0 };
  const position = findPointAtHeight(camera, [(box[0] + box[2]) / 2, box[3]], 0) ?? camera.target ?? [0, 0, 0];
  return { id: createId(), caption, position, size: starter_size ?? undefined, heading: -135 };
}

/** Return a copy of `object` beside it. `size` is that of a 3D object, which may omit it. */
export function duplicateObject(object, size = UNIT_SIZE) {
  return {
    ...object,
    id: createId(),
    name: undefined,
    position: object.position && roundPoint(object.position.with(0, object.position[0] + Math.max(size[0], size[1]))),
    box: object.box && translateBox(object.box, object.box[2] > 0.9 ? -0.08 : 0.08, 0.05),
  };
}

/** Make the displayed image the edit source. Edits change only objects, so other layout fields come from the image. */
export function startEditing(scene) {
  const layout = scene.isPhoto ? getGenerationInputs(scene).layout : scene.image.layout;
  const source = { ...scene.image, layout, source: null };
  return { ...scene, layout: { camera: scene.layout.camera, ...layout, objects: scene.layout.objects }, source };
}

/** End the edit and keep its image. Changes that were not yet generated are discarded, so the boxes match the image. */
export function stopEditing(scene) {
  if (!scene.image) return { ...scene, source: null, isPhoto: false };
  if (isImageUpToDate(scene) && !isUnedited(scene)) return { ...scene, source: null };
  return { ...fromImage(scene.image), source: null };
}

const isUnedited = (scene) =>
  Boolean(scene.source) && isDeepEqual(toFileLayout(scene.layout).objects, scene.source.layout.objects);

/** Display the source image if the edit changes no object. */
export const restoreSourceIfUnedited = (scene) => (isUnedited(scene) ? { ...scene, image: scene.source } : scene);

/** Return the fields of a scene that determine its image. */
export function getGenerationInputs({ layout, settings, source }) {
  return { layout: { ...toFileLayout(layout), file_name: undefined }, settings, source };
}

/** Return whether the displayed image matches the scene. */
export function isImageUpToDate(scene) {
  const { image, source } = scene;
  if (!image) return false;
  if (isAnnotatingPhoto(scene)) return true;
  if (isUnedited(scene)) return image.name === source.name;
  // After an edit ends, its image remains up to date until the scene changes.
  const expected = getGenerationInputs(scene);
  return isDeepEqual(expected, getGenerationInputs({ ...image, source: source && image.source }));
}
