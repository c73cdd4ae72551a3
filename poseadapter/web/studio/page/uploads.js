// Uploads of the meshes, photos and guides that a scene names. A scene refers to one as `{ file, sha256 }`.

import { withObject, withSettings } from "./scene.js";

const MESH_PATTERN = /\.(glb|gltf|obj|ply|stl|off)$/i;
const MULTI_FILE_MESH_PATTERN = /\.(gltf|obj)$/i;

export const isMeshFile = ({ name }) => MESH_PATTERN.test(name);
export const getBaseName = ({ file }) => file.split(/[/\\]/).pop();
export const hasFileName = (reference, { name }) => getBaseName(reference).toLowerCase() === name.toLowerCase();

/** Return the file reference in the value of an object's `mesh` or `image`, or undefined for a built-in proxy. */
export function toReference(key, value) {
  if (typeof value !== "string") return value;
  return key === "mesh" && !MESH_PATTERN.test(value) ? undefined : { file: value };
}

/** Return each file that `scene` names: its `reference`, its `key`, and the `id` of its object if it has one. */
export function listReferences({ layout, settings }) {
  const entries = layout.objects.flatMap((object) =>
    ["mesh", "image"].map((key) => ({ id: object.id, key, reference: toReference(key, object[key]) })),
  );
  return [...entries, { key: "guide", reference: settings.guide }].filter(({ reference }) => reference);
}

export const withReference = (scene, { id, key }, reference) =>
  id ? withObject(scene, id, { [key]: reference }) : withSettings(scene, { [key]: reference });

/** Return the entries of `listReferences(scene)` whose file is not on the server. */
export async function findMissingReferences(send, scene) {
  const entries = listReferences(scene);
  const isUploaded = ({ reference: { sha256 } }) =>
    sha256 && send(`/api/uploads/${sha256}`).catch((error) => (error.status === 404 ? false : Promise.reject(error)));
  const results = await Promise.all(entries.map(isUploaded));
  return entries.filter((_, index) => !results[index]);
}

/** Return the `name` and base64 `content` of `file`. Throw if it exceeds `maxBytes` or cannot be read. */
export async function encodeFile(file, maxBytes) {
  if (file.size > maxBytes) throw new Error(`${file.name} is too large. The limit is ${maxBytes / 2 ** 20} MB.`);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw new Error(`${file.name} cannot be read. Select files, not a directory.`);
  return { name: file.name, content: reader.result.split(",")[1] ?? "" };
}

/** Upload `file` and return its reference. The materials, buffers and textures of a mesh come from `otherFiles`. */
export async function uploadFile(send, file, otherFiles, maxBytes) {
  const companionFiles = MULTI_FILE_MESH_PATTERN.test(file.name) ? otherFiles.filter((item) => !isMeshFile(item)) : [];
  const [upload, ...companions] = await Promise.all(
    [file, ...companionFiles].map((item) => encodeFile(item, maxBytes)),
  );
  return send("/api/uploads", { ...upload, companions });
}
