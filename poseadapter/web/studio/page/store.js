// Immutable per-tab state. Every update dispatches "change", and a committed scene also dispatches "commit".
// "serverchange" means that the same request may now succeed, after a reconnection or an upload.

import { deepFreeze, isDeepEqual } from "/static/state.js";
import { fromLayout, getGenerationInputs, isAnnotatingPhoto, restoreSourceIfUnedited, withObject } from "./scene.js";
import { loadState, saveState } from "./storage.js";

const MAX_UNDO = 100;
const MAX_HISTORY = 60;

/** Return `history` with the boxes that `scene` draws on its photo, so that the thumbnail restores them. */
function withPhotoAnnotation(history, scene) {
  if (!isAnnotatingPhoto(scene)) return history;
  const { layout } = getGenerationInputs(scene);
  return history.map((image) =>
    image.name === scene.image?.name && !isDeepEqual(image.layout, layout) ? { ...image, layout, source: null } : image,
  );
}

export class Store extends EventTarget {
  #state;
  #mergeKey = null; // the `mergeKey` of the latest commit

  constructor(config) {
    super();
    this.config = deepFreeze(config);
    this.#state = deepFreeze({
      scene: fromLayout(config.examples[0].layout, { seed: "0" }),
      draft: null, // the uncommitted scene during a drag or text input
      past: [],
      future: [],
      history: [],
      selected: null, // an object's id
      live: config.live,
      showBoxes: true,
      showGuide: false,
      guideUrl: null, // the object URL of the guide preview
      hasNoGuide: false, // whether the preview is enabled and no image controls the scene
      latestResult: null, // the name and object URL of the newest image, which avoids refetching it
      turntableUrl: null, // the URL path of the newest turntable
      projection: { camera: {}, objects: {} }, // the response of /studio/project, with the objects keyed by ID
      validation: { size: null, notes: [], problems: [], settings: {} }, // the response of /studio/check
      generationProblems: [], // the errors of the last generation request
      notice: null,
      busy: {}, // the active request of each channel
      ...loadState(config.model),
    });
    this.persistState();
  }

  get state() {
    return this.#state;
  }

  /** The displayed scene, including uncommitted changes. */
  get scene() {
    return this.#state.draft ?? this.#state.scene;
  }

  get objects() {
    return this.scene.layout.objects;
  }

  /** The objects, with each 3D one's projection: its box, angles, faces, and any size or heading that it omits. */
  get displayedObjects() {
    return this.objects.map((object) => {
      const projection = object.position && this.#state.projection.objects[object.id];
      if (!projection) return object;
      const { size = projection.size, heading = object.look_at ? projection.heading : 0 } = object;
      return { ...object, ...projection, size, heading, projectedHeading: projection.heading };
    });
  }

  /** The layout's camera, with its `rays` and its `target` point. */
  get displayedCamera() {
    const { camera } = this.scene.layout;
    const projection = this.#state.projection.camera;
    const target = Array.isArray(camera?.look_at) ? camera.look_at : projection.target;
    return { ...projection, ...camera, fov: camera?.fov ?? projection.fov, target };
  }

  /** The selected one of `displayedObjects`. */
  get selectedObject() {
    return this.displayedObjects.find(({ id }) => id === this.#state.selected);
  }

  get problems() {
    const { validation, generationProblems } = this.#state;
    return validation.problems.length ? validation.problems : generationProblems;
  }

  setState(values) {
    this.#state = deepFreeze({ ...this.#state, ...values });
    this.dispatchEvent(new Event("change"));
  }

  /** Set `values`, and persist the state across reloads. */
  setPersistentState(values) {
    this.setState(values);
    this.persistState();
  }

  persistState() {
    saveState(this.config.model, { ...this.#state, scene: this.scene });
  }

  showNotice(text, isError = false) {
    this.setState({ notice: { text, isError } });
  }

  /** Display `draft` without committing it. */
  previewScene(draft) {
    this.setState({ draft });
  }

  previewObjectChange(id, values) {
    this.previewScene(withObject(this.scene, id, values));
  }

  /** Commit `next` as one undo step. Consecutive commits with the same `mergeKey` share one step. */
  commit(next = this.scene, mergeKey = null) {
    const { scene, past } = this.#state;
    const isMerged = Boolean(mergeKey) && mergeKey === this.#mergeKey;
    const isUnchanged = isDeepEqual(next, scene);
    this.#mergeKey = isMerged || !isUnchanged ? mergeKey : null;
    if (isUnchanged) return this.setState({ draft: null });
    this.#applyScene({
      scene: restoreSourceIfUnedited(next),
      past: isMerged ? past : [...past, scene].slice(-MAX_UNDO),
      future: [],
    });
  }

  /** Commit any draft, then commit `scene` as a separate undo step. */
  loadScene(scene) {
    this.commit();
    this.commit(scene);
  }

  undo() {
    this.commit();
    const { scene, past, future } = this.#state;
    if (past.length) this.#applyScene({ scene: past.at(-1), past: past.slice(0, -1), future: [...future, scene] });
  }

  redo() {
    this.commit();
    const { scene, past, future } = this.#state;
    if (future.length) this.#applyScene({ scene: future.at(-1), past: [...past, scene], future: future.slice(0, -1) });
  }

  /** Merge `values` into the scene and the draft, without an undo step and without ending an active drag. */
  amendScene(values) {
    const { scene, draft } = this.#state;
    this.setPersistentState({ scene: { ...scene, ...values }, draft: draft && { ...draft, ...values } });
  }

  addToHistory(image, blob) {
    URL.revokeObjectURL(this.#state.latestResult?.url);
    const latestResult = blob && { name: image.name, url: URL.createObjectURL(blob) };
    this.setPersistentState({ latestResult, history: [image, ...this.#state.history].slice(0, MAX_HISTORY) });
  }

  #applyScene(values) {
    const history = withPhotoAnnotation(this.#state.history, values.scene);
    this.setPersistentState({ ...values, history, draft: null, notice: null });
    this.dispatchEvent(new Event("commit"));
  }
}
