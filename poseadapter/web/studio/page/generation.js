// Keeps the server-computed state in sync with the scene: validation, the guide preview and, in live mode, the image.

import { sendRequest } from "/static/api.js";
import { isDeepEqual } from "/static/state.js";
import { RequestChannel } from "./request-channel.js";
import { getImageUrl, isImageUpToDate, isAnnotatingPhoto, hasFixedSize, getGenerationInputs, is3d } from "./scene.js";

const RETRY_INTERVAL_MS = 1000;
const TRANSIENT_STATUSES = [0, 429, 503]; // unreachable, queue full, shutting down

/** Return the problems of `error` with object IDs instead of indices, which may have changed since the request. */
function resolveProblemIds(error, { layout }) {
  return (error.problems ?? [{ message: error.message }]).map((problem) => ({
    ...problem,
    object: layout.objects[problem.object]?.id,
  }));
}

/** Return the request body for `scene`. */
export function buildSceneRequest(scene) {
  const {
    layout,
    settings: { margin, ...settings },
  } = getGenerationInputs(scene);
  return { layout, ...settings };
}

/** Return the request body for `scene` without an output size if the server takes that from an edit's source image. */
function buildValidationRequest(scene) {
  const request = buildSceneRequest(scene);
  if (!hasFixedSize(scene)) return request;
  const { width, height, aspect } = scene.layout;
  const projectionAspect = is3d(scene) ? (width && height ? width / height : aspect) : null;
  return { ...request, layout: { ...request.layout, width: null, height: null, aspect: projectionAspect } };
}

function buildEditRequest(scene) {
  const { source, settings } = scene;
  return { ...buildSceneRequest(scene), image: getImageUrl(source), before: source.layout, margin: settings.margin };
}

async function readPngSize(blob) {
  const header = new DataView(await blob.slice(16, 24).arrayBuffer());
  return [header.getUint32(0), header.getUint32(4)];
}

export class GenerationController {
  #requestedScene = null; // the scene of the latest image request
  #retryTimer = null;

  constructor(store) {
    this.store = store;
    [this.validationChannel, this.guideChannel, this.imageChannel] = ["check", "guide", "image"].map(
      (name) => new RequestChannel(store, name),
    );
    for (const type of ["commit", "serverchange"]) store.addEventListener(type, () => this.refresh());
  }

  refresh() {
    const { store } = this;
    const { scene, live } = store.state;
    const requestedScene = this.#requestedScene;
    const isSameTarget =
      requestedScene?.id === scene.id &&
      isDeepEqual(requestedScene.source, scene.source) &&
      requestedScene.isPhoto === scene.isPhoto;
    if (!isSameTarget || (live && !isDeepEqual(getGenerationInputs(requestedScene), getGenerationInputs(scene))))
      this.imageChannel.cancel();
    store.setState({ generationProblems: [] });
    if (live && !this.imageChannel.busy && !isImageUpToDate(scene)) {
      if (scene.layout.objects.length || scene.source) this.generateImage();
      else store.amendScene({ image: null });
    }
    this.#validateScene(scene);
    this.previewGuide();
  }

  generateImage() {
    const { store } = this;
    const requestedScene = store.state.scene;
    if (isAnnotatingPhoto(requestedScene))
      return store.showNotice(
        "Generating would replace the photo. Press Edit image to change it, or Close photo.",
        true,
      );
    if (requestedScene.source && requestedScene.image === requestedScene.source && isImageUpToDate(requestedScene))
      return store.showNotice("No object has changed yet.");
    if (
      this.imageChannel.busy &&
      isDeepEqual(getGenerationInputs(this.#requestedScene), getGenerationInputs(requestedScene))
    )
      return;
    this.#requestedScene = requestedScene;
    store.setState({ generationProblems: [], notice: null });
    const task = async (send) => {
      const { blob, location } = await (requestedScene.source
        ? send("/api/edit", buildEditRequest(requestedScene))
        : send("/api/generate", buildSceneRequest(requestedScene)));
      const imageMetadata = {
        name: location.split("/").pop(),
        size: await readPngSize(blob),
        isPhoto: requestedScene.isPhoto,
        isEdit: Boolean(requestedScene.source),
      };
      const image = { ...getGenerationInputs(requestedScene), ...imageMetadata };
      store.addToHistory(image, blob);
      const { scene } = store.state;
      const shouldDisplay =
        isDeepEqual(getGenerationInputs(requestedScene), getGenerationInputs(scene)) || !isImageUpToDate(scene);
      if (this.#requestedScene === requestedScene && this.imageChannel.busy && shouldDisplay)
        store.amendScene({ image });
    };
    this.imageChannel.run(
      task,
      (error) => this.#handleRequestError(error, { generationProblems: resolveProblemIds(error, requestedScene) }),
      "Generating…",
    );
  }

  /** Resolves when no image request is in flight. */
  async waitUntilIdle() {
    while (this.imageChannel.busy) await this.imageChannel.completion;
  }

  previewGuide() {
    const { store } = this;
    const { scene, showGuide } = store.state;
    function showPreview(guideUrl, hasNoGuide = false) {
      URL.revokeObjectURL(store.state.guideUrl);
      store.setState({ guideUrl, hasNoGuide });
    }
    this.guideChannel.cancel();
    if (!showGuide) return showPreview(null);
    const task = async (send) => {
      const { blob } = await send("/studio/preview", buildValidationRequest(scene));
      showPreview(blob && URL.createObjectURL(blob), !blob);
    };
    this.guideChannel.run(task, () => showPreview(null));
  }

  /** Handle a load failure of `image`. If its file was deleted, remove it from the scene and the history. */
  async handleImageError(image) {
    const { store } = this;
    const error = await sendRequest(getImageUrl(image)).then(
      () => null,
      (error) => error,
    );
    if (error?.status !== 404) return error && this.#handleRequestError(error, {});
    const { scene, history } = store.state;
    store.setPersistentState({ history: history.filter(({ name }) => name !== image.name) });
    if (scene.image?.name !== image.name) return;
    const isSource = !scene.source || scene.source.name === image.name;
    store.amendScene({ image: null, ...(isSource && { source: null, isPhoto: false }) });
    this.refresh();
    store.showNotice(error.message, true);
  }

  #validateScene(scene) {
    const { store } = this;
    const task = async (send) => {
      const validation = await send("/studio/check", buildValidationRequest(scene));
      // The server was restarted with a different model, whose state is stored under another key.
      if (validation.model !== store.config.model) location.reload();
      store.setState({ validation: { ...validation, problems: [] } });
    };
    this.validationChannel.run(task, (error) =>
      this.#handleRequestError(error, {
        validation: { ...store.state.validation, notes: [], problems: resolveProblemIds(error, scene) },
      }),
    );
  }

  #handleRequestError(error, values) {
    this.store.setState(values);
    if (!TRANSIENT_STATUSES.includes(error.status)) return;
    this.#retryTimer ??= setInterval(async () => {
      if (!(await sendRequest("/api/model").catch(() => null)) || !this.#retryTimer) return;
      this.#retryTimer = clearInterval(this.#retryTimer);
      for (const image of document.images) if (image.complete && !image.naturalWidth) image.removeAttribute("src");
      this.store.dispatchEvent(new Event("serverchange"));
    }, RETRY_INTERVAL_MS);
  }
}
