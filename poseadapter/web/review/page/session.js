// Per-tab state and the requests that update it. Requests identify images and objects by ID, not by index.

import { sendRequest } from "/static/api.js";
import { deepFreeze } from "/static/state.js";

const UNDO_STORAGE_KEY = "poseadapter/review/undo";
const DISMISSED_STORAGE_KEY = "poseadapter/review/dismissed";

export class Session extends EventTarget {
  #state = deepFreeze({
    view: null, // the server's view of the displayed image
    imageUrl: null,
    selected: null, // an object's id
    isZoomed: false,
    isMovingBox: false, // arrow keys move the box instead of rotating the object
    editor: null, // the open text editor, if any
    error: "",
    pendingCount: 0,
    revisions: JSON.parse(sessionStorage.getItem(UNDO_STORAGE_KEY)) ?? [], // this tab's undo stack
    dismissed: JSON.parse(localStorage.getItem(DISMISSED_STORAGE_KEY)) ?? [], // messages of unapplied decisions
  });
  #queue = Promise.resolve();
  #failureCount = 0;

  get state() {
    return this.#state;
  }

  get selectedObject() {
    return this.#state.view?.objects.find(({ id }) => id === this.#state.selected);
  }

  /** The image ID, object ID and label digest of the selection, as request fields. */
  get target() {
    const item = this.selectedObject;
    return item && { image: this.#state.view.image, object: item.id, digest: item.digest };
  }

  /** The messages of the displayed image's unapplied decisions, except the dismissed ones. */
  get notices() {
    return (this.#state.view?.unapplied ?? []).filter((message) => !this.#state.dismissed.includes(message));
  }

  /** Hide `notices` in this browser. The decisions remain in their file, since they may fit another dataset. */
  dismissNotices() {
    this.setState({ dismissed: [...this.#state.dismissed, ...this.notices].slice(-1000) });
    localStorage.setItem(DISMISSED_STORAGE_KEY, JSON.stringify(this.#state.dismissed));
  }

  setState(values) {
    this.#state = deepFreeze({ ...this.#state, ...values });
    if (values.revisions) sessionStorage.setItem(UNDO_STORAGE_KEY, JSON.stringify(values.revisions));
    this.dispatchEvent(new Event("change"));
  }

  /**
   * Run `task` after all earlier tasks, so that no key press is lost. A failure discards the pending tasks,
   * because they target the object that the failed task would have selected.
   */
  enqueue(task) {
    const failureCount = this.#failureCount;
    this.setState({ pendingCount: this.#state.pendingCount + 1 });
    this.#queue = this.#queue
      .then(() => failureCount === this.#failureCount && (this.setState({ error: "" }), task()))
      .catch((error) => (this.#failureCount++, this.setState({ error: error.message })))
      .finally(() => this.setState({ pendingCount: this.#state.pendingCount - 1 }));
  }

  /** POST `body` to `action` and display the returned view. The boxes and their image update together. */
  async requestView(action, body) {
    const view = await sendRequest(`/review/${action}`, body);
    let { imageUrl, revisions } = this.#state;
    if (view.revision) this.setState({ revisions: [...revisions, view.revision].slice(-1000) });
    if (view.image !== this.#state.view?.image || !imageUrl) {
      const imageResponse = view.problem
        ? null
        : await sendRequest(`/review/images/${view.image}`).catch((error) => void (view.problem = error.message));
      URL.revokeObjectURL(imageUrl);
      imageUrl = imageResponse ? URL.createObjectURL(imageResponse.blob) : null;
    }
    this.setState({ view, imageUrl, selected: view.selected });
  }

  /** POST a change. If the server rejects it, display the current labels, which another tab may have changed. */
  async saveChange(action, body) {
    await this.requestView(action, body).catch(async (error) => {
      if (error.status) await this.requestView("show", { image: body.image, object: body.object }).catch(() => {});
      throw new Error(`Not saved. ${error.message}`);
    });
  }

  async undo() {
    const revision = this.#state.revisions.at(-1);
    if (!revision) throw new Error("This tab has nothing to undo.");
    const popRevision = () => this.setState({ revisions: this.#state.revisions.slice(0, -1) });
    await this.requestView("undo", { revision }).then(popRevision, (error) => {
      if (error.status >= 400 && error.status < 500) popRevision();
      throw error;
    });
  }
}
