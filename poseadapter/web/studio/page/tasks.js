// Explicit user commands: planning, turntables, detection, depth order, conversion and saving.
// A scene change does not cancel them.

import { getElement, downloadFile, isTextInput } from "/static/dom.js";
import { isDeepEqual } from "/static/state.js";
import { buildSceneRequest } from "./generation.js";
import { RequestChannel } from "./request-channel.js";
import {
  withPhotoLayout,
  getImageUrl,
  hasFixedSize,
  isAnnotatingPhoto,
  withCanvasSizeOf,
  toFileLayout,
  getGenerationInputs,
  withLayout,
  withObject,
} from "./scene.js";

export class TaskController {
  constructor(store) {
    this.store = store;
    const channels = ["task", "convert", "save", "command", "restack"].map((name) => new RequestChannel(store, name));
    [this.jobChannel, this.convertChannel, this.saveChannel, this.commandChannel, this.depthChannel] = channels;
  }

  planLayout(instruction) {
    const { store } = this;
    const { id } = store.scene;
    const task = async (send) => {
      const layout = await send("/api/plan", { instruction });
      if (store.scene.id !== id || hasFixedSize(store.scene))
        return store.showNotice("The plan was discarded, because another scene or an edit was started meanwhile.");
      store.loadScene(withCanvasSizeOf(store.scene, layout));
    };
    this.jobChannel.runCommand(task, `Planning with ${store.config.planner}…`);
  }

  generateTurntable() {
    const { scene, objects, selectedObject } = this.store;
    const task = async (send) => {
      const { location } = await send("/api/turntable", {
        ...buildSceneRequest(scene),
        object: objects.findIndex(({ id }) => id === selectedObject.id),
      });
      this.store.setPersistentState({ turntableUrl: location });
      // A modal dialog would take the focus from the input.
      if (isTextInput(document.activeElement) || this.store.state.draft)
        this.store.showNotice("The turntable is ready. Press Last turntable to see it.");
      else this.showTurntable();
    };
    this.jobChannel.runCommand(task, `Turning ${selectedObject.caption}…`);
  }

  showTurntable() {
    const dialog = getElement("turntable-dialog");
    dialog.querySelector("img").src = dialog.querySelector("a").href = this.store.state.turntableUrl;
    dialog.showModal();
  }

  detectObjects(text) {
    const { store } = this;
    const { image } = store.scene;
    const task = async (send) => {
      const categories = text.split(",").filter((name) => name.trim());
      const layout = await send("/api/detect", { image: getImageUrl(image), categories });
      store.commit();
      const { scene } = store;
      if (!isAnnotatingPhoto(scene) || scene.image.name !== image.name)
        return store.showNotice("The detected boxes were discarded, because their photo is no longer being annotated.");
      store.commit(withPhotoLayout(scene, { ...scene.layout, objects: layout.objects }));
    };
    this.jobChannel.runCommand(task, "Finding objects…");
  }

  /** Move object `id` one step `nearer` or farther. Calls are serialized, since each depends on the previous result. */
  async changeDepthOrder(id, nearer) {
    const { store } = this;
    while (this.depthChannel.busy) await this.depthChannel.completion;
    const { scene, objects } = store;
    const objectIndex = objects.findIndex((item) => item.id === id);
    const task = async (send) => {
      const { depths } = await send("/studio/restack", {
        layout: getGenerationInputs(scene).layout,
        object: objectIndex,
        nearer,
      });
      store.commit(
        objects.reduce(
          (next, item, index) => withObject(next, item.id, { depth: depths[index] ?? undefined }),
          store.scene,
        ),
      );
    };
    if (objectIndex >= 0) this.depthChannel.runCommand(task);
  }

  /** Convert the scene to a 3D layout, or to its 2.5D projection. */
  convertLayout(to3d) {
    const { store } = this;
    this.convertChannel.runCommand(async (send) => {
      const { layout } = getGenerationInputs(store.scene);
      const converted = await send("/studio/convert", { layout, to_3d: to3d });
      if (!isDeepEqual(layout, getGenerationInputs(store.scene).layout))
        return store.showNotice("The scene changed meanwhile, so it was not converted.");
      const objects = converted.objects.map((object, index) => ({ ...object, id: store.objects[index].id }));
      store.commit(withLayout(store.scene, { camera: converted.camera, objects }));
    });
  }

  saveLayout() {
    const layout = toFileLayout(this.store.scene.layout);
    this.saveChannel.runCommand(async (send) => {
      const { text } = await send("/studio/layout-file", { layout });
      downloadFile(`data:application/json,${encodeURIComponent(text)}`, "layout.json");
    });
  }

  copyCommand() {
    const { store } = this;
    const { name } = store.scene.image;
    this.commandChannel.runCommand(async (send) => {
      const { command } = await send(`/studio/command/${name}`);
      const prefix = await navigator.clipboard.writeText(command).then(
        () => "Copied",
        () => "Copy this",
      );
      store.showNotice(`${prefix}: ${command}`);
    });
  }
}
