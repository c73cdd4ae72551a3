import { sendRequest } from "/static/api.js";
import { getElement, createElement } from "/static/dom.js";
import { deepFreeze } from "/static/state.js";

const HTTP_CONFLICT = 409;
// Input is ignored for this long after a question appears, so that a repeated click or key press cannot answer it.
const INPUT_DELAY_MS = 400;

let state = deepFreeze({ view: null, busy: false, error: "", conflictingName: null });

function setState(values) {
  state = deepFreeze({ ...state, ...values });
  const { view, busy, error, conflictingName } = state;
  document.body.ariaBusy = busy;
  getElement("error").textContent = error;
  getElement("welcome").hidden = Boolean(view);
  getElement("resume").hidden = !conflictingName;
  getElement("answers").hidden = getElement("leave").hidden = !view;
  getElement("task").hidden = getElement("yes").hidden = getElement("no").hidden = !view?.key;
  getElement("done").hidden = !view || Boolean(view.key);
  getElement("yes").disabled = getElement("no").disabled = getElement("leave").disabled = busy;
  getElement("undo").disabled = busy || !view?.previous;
  getElement("name").textContent = view ? `Rating as ${view.rater}` : "";
  getElement("progress").textContent = view ? `${view.answered} of ${view.total} answered` : "";
  for (const field of ["subject", "question", "hint"]) getElement(field).textContent = view?.[field] ?? "";
  getElement("directions").replaceChildren(...(view?.asked ?? []).map((line) => createElement("li", {}, line)));
}

/** POST `body` to `action`, and display the next question once its images have decoded. */
async function sendAction(action, body) {
  if (state.busy) return;
  setState({ busy: true, error: "", conflictingName: null });
  try {
    const view = await sendRequest(`/rate/${action}`, body);
    const images = (view.images ?? []).map((key) =>
      createElement("img", { src: `/rate/images/${key}`, alt: "The image to rate" }),
    );
    await Promise.all(images.map((image) => image.decode())).catch(() => {
      throw new Error("The next image could not be loaded. Contact the study's organizer.");
    });
    getElement("images").replaceChildren(...images);
    setState({ view });
    scrollTo(0, 0);
    document.activeElement.blur();
    await new Promise((resolve) => setTimeout(resolve, INPUT_DELAY_MS));
  } catch (error) {
    const isUnsaved = action === "answer" && error.status !== undefined;
    setState({
      error: `${isUnsaved ? "Not saved. " : ""}${error.message}`,
      conflictingName: error.status === HTTP_CONFLICT ? body.rater : null,
    });
  }
  setState({ busy: false });
}

const submitAnswer = (passed) =>
  state.view?.key && sendAction("answer", { rater: state.view.rater, key: state.view.key, passed });
const keyHandlers = {
  y: () => submitAnswer(true),
  n: () => submitAnswer(false),
  u: () => state.view?.previous && sendAction("undo", { rater: state.view.rater, key: state.view.previous }),
};
for (const [id, key] of Object.entries({ yes: "y", no: "n", undo: "u" })) {
  getElement(id).onclick = ({ detail }) => detail === 2 || keyHandlers[key](); // ignore the second click of a slow double click
}

document.addEventListener("keydown", (event) => {
  if (!(event.ctrlKey || event.metaKey || event.altKey || event.repeat)) keyHandlers[event.key?.toLowerCase()]?.();
});

getElement("welcome").onsubmit = (event) => (
  event.preventDefault(),
  sendAction("join", { rater: getElement("rater").value })
);
getElement("rater").oninput = () => setState({ error: "", conflictingName: null });
getElement("resume").onclick = () => sendAction("join", { rater: state.conflictingName, resume: true });
getElement("leave").onclick = () => (setState({ view: null, error: "" }), getElement("rater").select());
