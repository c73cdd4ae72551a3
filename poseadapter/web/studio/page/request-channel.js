// A channel has at most one request in flight. A new request aborts the previous one in the same channel only.

import { sendRequest } from "/static/api.js";

const POLL_INTERVAL_MS = 500;

export class RequestChannel {
  #controller = null;
  /** Resolves when the latest request has succeeded, failed or been cancelled. */
  completion = Promise.resolve();

  constructor(store, name) {
    Object.assign(this, { store, name });
  }

  get busy() {
    return Boolean(this.#controller);
  }

  /** Abort the active request. Closing the connection cancels its job on the server. */
  cancel() {
    this.#controller?.abort();
    this.#controller = null;
    this.#reportActivity(undefined);
  }

  /**
   * Run `task(send)`, and pass a failure to `onError`. `send` throws once the task is replaced or cancelled.
   * With `statusText`, requests are sent as named jobs and their progress is polled.
   */
  run(task, onError, statusText) {
    this.cancel();
    const { signal } = (this.#controller = new AbortController());
    const jobName = crypto.randomUUID();
    const pollProgress = async () => {
      const state = await sendRequest(`/api/jobs/${jobName}`, null, signal).catch(() => null);
      if (state?.progress && this.#controller?.signal === signal)
        this.#reportActivity({ statusText, progress: state.progress });
    };
    const timer = statusText && setInterval(pollProgress, POLL_INTERVAL_MS);
    this.#reportActivity({ statusText });
    return (this.completion = task((path, body) =>
      sendRequest(statusText ? `${path}?job=${jobName}` : path, body, signal),
    )
      .catch((error) => signal.aborted || onError(error))
      .finally(() => {
        clearInterval(timer);
        if (this.#controller?.signal === signal) this.cancel();
      }));
  }

  /** Run `task` for a command of the user: commit any draft first, and show a failure as a notice. */
  runCommand(task, statusText) {
    this.store.commit();
    this.store.setState({ notice: null });
    this.run(task, (error) => this.store.showNotice(error.message, true), statusText);
  }

  #reportActivity(activity) {
    this.store.setState({ busy: { ...this.store.state.busy, [this.name]: activity } });
  }
}
