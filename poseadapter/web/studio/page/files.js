// Opening layouts, images and the files that they name, and attaching a file to the scene.

import { RequestChannel } from "./request-channel.js";
import {
  fromImage,
  fromLayout,
  getReusableSettings,
  isAnnotatingPhoto,
  startEditing,
  withPhotoLayout,
} from "./scene.js";
import {
  encodeFile,
  findMissingReferences,
  getBaseName,
  hasFileName,
  isMeshFile,
  uploadFile,
  withReference,
} from "./uploads.js";

const RECORD_CHUNK = "tEXtposeadapter\0"; // the PNG chunk with a record, which precedes the pixel data
const HEADER_BYTES = 4096;

/** Return the first of `files` that contains a layout. */
async function findLayoutFile(files) {
  for (const file of files)
    if (/\.json$/i.test(file.name) || (await file.slice(0, HEADER_BYTES).text()).includes(RECORD_CHUNK)) return file;
}

export class FileController {
  constructor(store) {
    this.store = store;
    this.openChannel = new RequestChannel(store, "open");
    this.attachChannel = new RequestChannel(store, "attach");
  }

  /** Open a layout or an image among `files`, and upload those that it names, or that the current scene lacks. */
  openFiles(files) {
    const { store } = this;
    this.openChannel.runCommand(async (send) => {
      const missingEntries = await findMissingReferences(send, store.scene);
      const isMissing = (file) => missingEntries.some(({ reference }) => hasFileName(reference, file));
      const sceneFile = await findLayoutFile(files.filter((file) => !isMissing(file)));
      if (!sceneFile && files.some(isMissing)) return this.#uploadMissingFiles(send, files);
      if (!sceneFile && files.some(isMeshFile)) {
        if (!store.selectedObject) throw new Error("Select an object first: a mesh file becomes its proxy.");
        return this.attachFile("mesh", files);
      }
      await this.#openScene(send, sceneFile ?? files[0]);
      await this.#uploadMissingFiles(
        send,
        files.filter((file) => file !== sceneFile),
      );
    });
  }

  /** Upload `files` as the scene's "guide", or as the selected object's "mesh" or "image". */
  async attachFile(key, files) {
    const { store } = this;
    const [id, sceneId] = [key === "guide" ? undefined : store.selectedObject.id, store.scene.id];
    while (this.attachChannel.busy) await this.attachChannel.completion;
    this.attachChannel.runCommand(async (send) => {
      const file = key === "mesh" ? files.find(isMeshFile) : files[0];
      if (!file) throw new Error("Expected a mesh file: .glb, .gltf, .obj, .ply, .stl or .off.");
      const reference = await uploadFile(send, file, files, store.config.max_upload);
      if (store.scene.id !== sceneId) throw new Error(`${file.name} was not attached, because the scene was replaced.`);
      store.commit();
      store.commit(withReference(store.scene, { id, key }, reference));
    });
  }

  async #openScene(send, file) {
    const { store } = this;
    const { layout, settings, image, notice } = await send(
      "/studio/open",
      await encodeFile(file, store.config.max_upload),
    );
    const { scene } = store;
    if (!image)
      return store.loadScene(
        isAnnotatingPhoto(scene) ? withPhotoLayout(scene, layout) : fromLayout(layout, getReusableSettings(scene)),
      );
    const openedImage = { ...image, layout, settings: settings ?? getReusableSettings(scene), source: null };
    store.addToHistory(openedImage);
    const openedScene = fromImage(openedImage);
    store.loadScene(image.isEdit ? startEditing(openedScene) : openedScene);
    if (notice) store.showNotice(notice);
  }

  /** Upload each of `files` that the scene names and the server lacks. Then list those that are still missing. */
  async #uploadMissingFiles(send, files) {
    const { store } = this;
    const entries = await findMissingReferences(send, store.scene);
    if (!entries.length) return;
    const isNamed = (file) => entries.some(({ reference }) => hasFileName(reference, file));
    const unnamedFiles = files.filter((file) => !isNamed(file));
    const [uploads, missingNames, changedNames] = [[], new Set(), new Set()];
    for (const entry of entries) {
      const { reference } = entry;
      const candidates = files.filter((file) => hasFileName(reference, file));
      if (!candidates.length) {
        missingNames.add(getBaseName(reference));
        continue;
      }
      // One name cannot stand for two paths, since the browser does not report a file's directory.
      if (
        entries.some((other) => other.reference.file !== reference.file && hasFileName(other.reference, candidates[0]))
      )
        throw new Error(`Several files are named ${candidates[0].name}. Choose each one in its object's panel.`);
      const { sha256 } = await uploadFile(send, candidates[0], unnamedFiles, store.config.max_upload);
      if (reference.sha256 && reference.sha256 !== sha256) changedNames.add(getBaseName(reference));
      uploads.push([entry, { ...reference, sha256 }]);
    }
    store.commit(uploads.reduce((scene, upload) => withReference(scene, ...upload), store.scene));
    store.dispatchEvent(new Event("serverchange"));
    if (missingNames.size)
      store.showNotice(`The scene also needs ${[...missingNames].join(", ")}. Open or drop the files here.`, true);
    else if (changedNames.size)
      store.showNotice(`${[...changedNames].join(", ")} changed since the scene was saved. The new content is used.`);
  }
}
