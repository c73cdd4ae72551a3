import { getElement, createElement, syncChildren } from "/static/dom.js";
import { clamp } from "/static/geometry.js";
import { Session } from "./session.js";
import { mountStage, renderStage, computeViewport } from "./stage.js";

const ANGLE_STEP = 5; // degrees
const BOX_STEP = 0.01; // a fraction of the viewport
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

const session = new Session();
const textInput = getElement("text");

// Rendering

function createRow({ id }) {
  const onclick = () => selectObject(session.state, id);
  return createElement(
    "li",
    { onclick },
    createElement("div", { className: "caption" }),
    createElement("div", { className: "muted" }),
  );
}

function updateRow(row, item) {
  const facing = item.angles ? `faces ${item.direction} (${item.angles.map(Math.round).join(", ")})` : "no orientation";
  const details = [item.category, facing, item.box ? null : "no box", item.verdict && `${item.verdict}ed`];
  row.className = `${item.verdict ?? ""} ${item === session.selectedObject ? "selected" : ""}`;
  row.firstChild.textContent = item.caption;
  row.lastChild.textContent = details.filter(Boolean).join(" · ");
}

function formatStatus({ decided, finished, unreachable }) {
  if (!finished) return `Decisions saved: ${decided}`;
  if (unreachable) return `Undecided objects in missing images: ${unreachable}. Restore those images to review them.`;
  return "Every object is decided. Stop the command with Ctrl-C to update the dataset.";
}

function render() {
  const { view, editor, error, isMovingBox, pendingCount } = session.state;
  document.body.ariaBusy = pendingCount > 0;
  document.body.classList.toggle("moving", isMovingBox);
  getElement("error").textContent = error || (view?.problem ?? "");
  getElement("notice").hidden = !session.notices.length;
  getElement("notice-text").textContent = session.notices.join("\n");
  getElement("editor").hidden = !editor;
  getElement("editor-label").textContent = editor?.label ?? "";
  if (!view) return;
  renderStage(session.state, session.selectedObject);
  syncChildren(getElement("objects"), view.objects, createRow, updateRow);
  getElement("objects").querySelector(".selected")?.scrollIntoView({ block: "nearest" });
  getElement("position").textContent = `Image ${view.index + 1} of ${view.images}`;
  getElement("bad-rows").textContent = view.bad_rows ? `Invalid rows skipped: ${view.bad_rows} (see the terminal)` : "";
  getElement("file").textContent = view.file_name;
  getElement("prompt").textContent = view.prompt;
  getElement("status").textContent = formatStatus(view);
}

// Actions

const getImageFields = () => ({ image: session.state.view.image });
const saveCorrection = (changes, target = session.target) =>
  target && session.saveChange("decide", { ...target, changes });

/** Select a clicked object, unless earlier queued key presses have navigated to another image. */
function selectObject({ view, editor }, selected) {
  if (!editor) session.enqueue(() => view.image === session.state.view.image && session.setState({ selected }));
}

/** Save a dragged `box`. Changes that this tab queued before the drag may have updated the digest of `target`. */
function saveDraggedBox(target, box) {
  const { image, objects } = session.state.view;
  const item = image === target.image ? objects.find(({ id }) => id === target.object) : null;
  return saveCorrection({ box }, { ...target, digest: item?.digest ?? target.digest });
}

function moveSelection(offset) {
  const { objects } = session.state.view;
  const next = objects[objects.indexOf(session.selectedObject) + offset];
  return next ? session.setState({ selected: next.id }) : moveToImage(offset, offset < 0);
}

function moveToImage(offset, last = false) {
  const { index, images } = session.state.view;
  if (index + offset >= 0 && index + offset < images)
    return session.requestView("show", { ...getImageFields(), by: offset, last });
}

async function saveVerdict(verdict) {
  if (session.target) await session.saveChange("decide", { ...session.target, verdict });
  const { index, images, objects } = session.state.view;
  await (index === images - 1 && session.selectedObject === objects.at(-1)
    ? session.requestView("next-open", getImageFields())
    : moveSelection(1));
}

function rotateObject(azimuth, polar = 0, rotation = 0) {
  const [a, p, r] = session.selectedObject?.angles ?? [0, 0, 0];
  return saveCorrection({ angles: [a + azimuth, clamp(p + polar, -90, 90), r + rotation] });
}

const setAzimuth = (azimuth) =>
  saveCorrection({ angles: [azimuth, ...(session.selectedObject?.angles?.slice(1) ?? [0, 0])] });

function adjustBox([right, down], resize) {
  const [x0, y0, x1, y1] = session.selectedObject?.box ?? [0.35, 0.35, 0.65, 0.65];
  const distance = BOX_STEP * computeViewport(session.selectedObject?.box, session.state.isZoomed)[2];
  const [dx, dy] = [
    clamp(right * distance, resize ? -1 : -x0, 1 - x1),
    clamp(down * distance, resize ? -1 : -y0, 1 - y1),
  ];
  return saveCorrection({ box: resize ? [x0, y0, x1 + dx, y1 + dy] : [x0 + dx, y0 + dy, x1 + dx, y1 + dy] });
}

// Text editor

function openEditor(editor, value) {
  session.setState({ editor });
  textInput.value = value;
  textInput.focus();
}

function closeEditor() {
  textInput.blur();
  session.setState({ editor: null });
}

/**
 * Open the editor immediately, so that subsequent key presses are text input. `prepare` is queued after the earlier
 * key presses, and returns the initial `value` and the `submit` handler.
 */
function promptForText(label, prepare) {
  let prepared = null;
  const editor = { label, getPrepared: () => prepared };
  openEditor(editor, "");
  session.enqueue(() => {
    prepared = prepare();
    if (session.state.editor !== editor || textInput.value || !prepared?.value) return;
    textInput.value = prepared.value;
    textInput.select();
  });
}

getElement("editor").onsubmit = (event) => {
  event.preventDefault();
  const [{ editor }, { value }] = [session.state, textInput];
  const isUnchanged = !value && !editor.getPrepared(); // Enter was pressed before the initial value was set
  closeEditor();
  if (isUnchanged) return;
  session.enqueue(async () => {
    if (!editor.getPrepared()) throw new Error(`Not saved: no object was selected for "${value}".`);
    await editor
      .getPrepared()
      .submit(value)
      .catch((error) => {
        if (!session.state.editor) openEditor(editor, value);
        throw error;
      });
  });
};

// Keyboard shortcuts

const queuedActions = {
  a: () => saveVerdict("accept"),
  r: () => saveVerdict("reject"),
  f: () => rotateObject(180),
  ",": () => rotateObject(0, 0, ANGLE_STEP),
  ".": () => rotateObject(0, 0, -ANGLE_STEP),
  0: () => saveCorrection({ angles: null }),
  j: () => moveSelection(1),
  k: () => moveSelection(-1),
  pagedown: () => moveToImage(1),
  pageup: () => moveToImage(-1),
  o: () => session.requestView("next-open", getImageFields()),
  u: () => session.undo(),
  d: () => session.dismissNotices(),
};
for (let key = 1; key <= 8; key++) queuedActions[key] = () => setAzimuth((key - 1) * 45);

// These bypass the queue, because they change how subsequent key presses are interpreted.
const immediateActions = {
  b: () => session.setState({ isMovingBox: !session.state.isMovingBox }),
  z: () => session.setState({ isZoomed: !session.state.isZoomed }),
  escape: () => (closeEditor(), session.setState({ isMovingBox: false })),
  c: () =>
    promptForText("Caption", () => {
      const { target, selectedObject } = session;
      return target && { value: selectedObject.caption, submit: (caption) => saveCorrection({ caption }, target) };
    }),
  g: () =>
    promptForText("Image number", () => ({
      submit: (number) => session.requestView("go-to", { number: parseInt(number) || 0 }),
    })),
  n() {
    promptForText("What was missed? A short noun", () => {
      const image = getImageFields();
      return { submit: (category) => session.saveChange("add", { ...image, category }) };
    });
    session.setState({ isMovingBox: true });
  },
};

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const { view, editor, isMovingBox } = session.state;
  if (!view || event.ctrlKey || event.metaKey || event.altKey) return;
  if (editor && key !== "escape") return textInput.focus(); // key presses go to the open editor regardless of focus
  if (Object.hasOwn(ARROWS, key)) {
    const [right, down] = ARROWS[key];
    session.enqueue(
      isMovingBox
        ? () => adjustBox([right, down], event.shiftKey)
        : () => rotateObject(-right * ANGLE_STEP, -down * ANGLE_STEP),
    );
  } else if (Object.hasOwn(immediateActions, key)) {
    immediateActions[key]();
  } else if (Object.hasOwn(queuedActions, key)) {
    // Ignore auto-repeat, which would accept or reject objects that were never displayed.
    if (event.repeat && "ar".includes(key)) return;
    session.setState({ isMovingBox: false });
    session.enqueue(queuedActions[key]);
  } else return;
  event.preventDefault();
});

document.addEventListener(
  "mousedown",
  (event) => session.state.editor && event.target !== textInput && event.preventDefault(),
);
mountStage({
  onPointerDown: () => session.state.view && !session.state.editor && { ...session.state, target: session.target },
  onClick: selectObject,
  onDrag: ({ target }, box) => target && session.enqueue(() => saveDraggedBox(target, box)),
});
getElement("stage").ondblclick = immediateActions.z;
getElement("dismiss").onclick = () => session.dismissNotices();
session.addEventListener("change", render);
addEventListener("resize", render);
session.enqueue(() => session.requestView("next-open", {}));
