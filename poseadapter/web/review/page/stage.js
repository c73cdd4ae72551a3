// The image and its boxes. A click selects a box, and a drag replaces the selected box.

import { createAxisShapes } from "/static/axes.js";
import { getElement, createSvgElement } from "/static/dom.js";
import { clamp } from "/static/geometry.js";

// In screen pixels. A shorter or thinner gesture is a click, so a small box is drawn after zooming.
const MIN_DRAG_DIAGONAL = 24;
const MIN_DRAG_SIDE = 8;
const ZOOM_CONTEXT_FACTOR = 3; // the size of the zoomed viewport relative to the box
const MAX_ZOOM = 25;

const stage = getElement("stage");

/** Return the visible region as image fractions: [left, top, side]. */
export function computeViewport(box, isZoomed) {
  if (!isZoomed || !box) return [0, 0, 1];
  const [x0, y0, x1, y1] = box;
  const side = clamp(ZOOM_CONTEXT_FACTOR * Math.max(x1 - x0, y1 - y0), 1 / MAX_ZOOM, 1);
  return [clamp((x0 + x1 - side) / 2, 0, 1 - side), clamp((y0 + y1 - side) / 2, 0, 1 - side), side];
}

function createBoxOutline([x0, y0, x1, y1], [width, height], className) {
  return createSvgElement("rect", {
    class: className,
    x: x0 * width,
    y: y0 * height,
    width: (x1 - x0) * width,
    height: (y1 - y0) * height,
  });
}

function createAxesGroup({ box, angles }, [width, height]) {
  const [x0, y0, x1, y1] = box ?? [0, 0, 1, 1];
  const unit = 1.6 / stage.getScreenCTM().a; // keeps the stroke width constant at any zoom
  const length = clamp((0.45 * Math.min((x1 - x0) * width, (y1 - y0) * height)) / unit, 20, 110);
  const group = createSvgElement("g", {
    class: "axes",
    transform: `translate(${((x0 + x1) / 2) * width} ${((y0 + y1) / 2) * height}) scale(${unit})`,
  });
  const [azimuth, polar, rotation] = angles ?? [];
  group.append(...createAxisShapes({ azimuth, polar, rotation }, length));
  return group;
}

export function renderStage({ view, imageUrl, isZoomed }, selected) {
  const [width, height] = view.size;
  const [left, top, side] = computeViewport(selected?.box, isZoomed);
  stage.setAttribute("viewBox", [left * width, top * height, side * width, side * height].join(" "));
  for (const [name, value] of Object.entries({ width, height, href: imageUrl ?? "" })) {
    if (getElement("image").getAttribute(name) !== String(value)) getElement("image").setAttribute(name, value);
  }
  const boxes = view.objects
    .filter(({ box }) => box)
    .map((item) => createBoxOutline(item.box, view.size, `${item.verdict} ${item === selected ? "selected" : ""}`));
  getElement("marks").replaceChildren(...boxes, ...(selected ? [createAxesGroup(selected, view.size)] : []));
}

/** `onPointerDown()` returns a state snapshot for `onClick` and `onDrag`, or a falsy value to ignore the gesture. */
export function mountStage({ onPointerDown, onClick, onDrag }) {
  stage.onpointerdown = (downEvent) => {
    const snapshot = !downEvent.button && onPointerDown();
    if (!snapshot) return;
    const { size, objects } = snapshot.view;
    const screenToImage = stage.getScreenCTM().inverse();
    const toImagePoint = ({ clientX, clientY }) => {
      const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(screenToImage);
      return [clamp(x / size[0], 0, 1), clamp(y / size[1], 0, 1)];
    };
    const [x, y] = toImagePoint(downEvent);
    const computeDragBox = ([toX, toY]) => [Math.min(x, toX), Math.min(y, toY), Math.max(x, toX), Math.max(y, toY)];
    const isDrag = (event) => {
      const sides = [event.clientX - downEvent.clientX, event.clientY - downEvent.clientY].map(Math.abs);
      return Math.min(...sides) >= MIN_DRAG_SIDE && Math.hypot(...sides) >= MIN_DRAG_DIAGONAL;
    };
    stage.setPointerCapture(downEvent.pointerId);
    stage.onpointermove = (event) =>
      getElement("drag-preview").replaceChildren(
        ...(isDrag(event) ? [createBoxOutline(computeDragBox(toImagePoint(event)), size, "selected")] : []),
      );
    stage.onpointerup = stage.onpointercancel = (event) => {
      stage.onpointermove = stage.onpointerup = stage.onpointercancel = null;
      getElement("drag-preview").replaceChildren();
      if (event.type === "pointercancel") return;
      if (isDrag(event)) return onDrag(snapshot, computeDragBox(toImagePoint(event)));
      // Select the smallest box under the pointer, so that nested boxes are selectable.
      const computeArea = ({ box: [x0, y0, x1, y1] }) => (x1 - x0) * (y1 - y0);
      const hitObjects = objects.filter(({ box }) => box && box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3]);
      if (hitObjects.length) onClick(snapshot, hitObjects.sort((a, b) => computeArea(a) - computeArea(b))[0].id);
    };
  };
}
