// The canvas: box overlays on the image, and the dial that rotates the selected object.

import { createAxisShapes } from "/static/axes.js";
import { getElement, createElement, createSvgElement, setAttributes, syncChildren } from "/static/dom.js";
import { clamp, toRadians, resizeBox, getDirectionIndex, computeBoundingBox, wrapAzimuth } from "/static/geometry.js";
import { listenForDrags } from "./drag.js";
import { dragObject, rotateObject, setAzimuth } from "./pose.js";
import { withAddedObject, getImageUrl, hasFixedSize, createObject } from "./scene.js";

const EDGES = ["n", "e", "s", "w", "nw", "ne", "se", "sw"];
const DIAL_CLEARANCE = 50; // the dial's radius plus a margin, in pixels
const RING_RADIUS = 36;
const POINTER_FOCUS_OPTIONS = { preventScroll: true, focusVisible: false };

/** Return the ring position of `azimuth`. The ring is a top view, with the viewer at the bottom and image-left at left. */
const getRingPoint = (azimuth) => [
  -RING_RADIUS * Math.sin(toRadians(azimuth)),
  RING_RADIUS * Math.cos(toRadians(azimuth)),
];

function drawAxes(group, object, length) {
  if (group.renderedObject !== object) group.replaceChildren(...createAxisShapes(object, length));
  group.renderedObject = object;
}

function showImage(node, url) {
  node.hidden = !url;
  if (url && node.getAttribute("src") !== url) node.src = url;
}

export function mountCanvas(store) {
  const [workspace, stage, boxes, dial] = ["workspace", "stage", "boxes", "dial"].map(getElement);
  const { box_colours, directions } = store.config;
  const selectObject = (selected) => store.setPersistentState({ selected });
  let isDialActive = false; // the dial is not repositioned while it is dragged

  for (const azimuth of Object.values(directions)) {
    const [cx, cy] = getRingPoint(azimuth);
    dial.querySelector(".ticks").append(createSvgElement("circle", { cx, cy, r: 1.3 }));
  }

  function createBox({ id }) {
    return createElement(
      "div",
      { className: "box", role: "group", onfocus: () => selectObject(id) },
      createSvgElement("svg", { class: "axes", viewBox: "-40 -40 80 80" }),
      createElement("span", { className: "tag" }),
      createElement("span", { className: "problem" }),
      ...EDGES.map((edges) => createElement("i", { className: `handle ${edges}`, edges })),
    );
  }

  function updateBox(node, object, index) {
    node.hidden = !object.box;
    if (!object.box) return;
    const [x0, y0, x1, y1] = object.box;
    node.style.inset = [y0, 1 - x1, 1 - y1, x0].map((value) => `${100 * value}%`).join(" ");
    // Smaller boxes get a higher z-index, so that nested boxes are selectable.
    node.style.zIndex = Math.round(1000 * (1 - (x1 - x0) * (y1 - y0)));
    node.style.setProperty("--colour", box_colours[index % box_colours.length]);
    node.classList.toggle("selected", object.id === store.state.selected);
    node.classList.toggle("projected", Boolean(object.position));
    // Only one box is a tab stop, so that Tab moves from it to its inputs.
    node.tabIndex = object.id === (store.selectedObject ?? store.displayedObjects.find(({ box }) => box)).id ? 0 : -1;
    node.ariaLabel = node.querySelector(".tag").textContent = object.caption;
    const problem = store.problems.find((item) => item.object === object.id);
    node.querySelector(".problem").textContent = problem?.message.split(". ")[0] ?? "";
    drawAxes(node.querySelector(".axes"), object, 34);
  }

  function updateCuboid(node, { faces = [] }, index) {
    node.style.setProperty("--colour", box_colours[index % box_colours.length]);
    const paths = faces.map((points) => (points.length ? `M${points.join(" ")}Z` : ""));
    setAttributes(node.firstChild, { d: paths[0] ?? "" });
    setAttributes(node.lastChild, { d: paths.join("") });
  }

  function createCuboid() {
    const node = createSvgElement("g", {});
    node.append(createSvgElement("path", { class: "front" }), createSvgElement("path", { class: "edges" }));
    return node;
  }

  /** Position the dial on the first side of `box` where it fits, so that it does not cover the box. */
  function positionDial(box) {
    const [workspaceRect, stageRect] = [workspace, stage].map((node) => node.getBoundingClientRect());
    const [x0, y0, x1, y1] = box.map((value, side) => value * (side % 2 ? stageRect.height : stageRect.width));
    const [cx, cy] = [(x0 + x1) / 2, (y0 + y1) / 2];
    const clampToWorkspace = ([x, y]) => [
      clamp(
        x,
        workspaceRect.left - stageRect.left + DIAL_CLEARANCE,
        workspaceRect.right - stageRect.left - DIAL_CLEARANCE,
      ),
      clamp(
        y,
        workspaceRect.top - stageRect.top + DIAL_CLEARANCE + 20,
        workspaceRect.bottom - stageRect.top - DIAL_CLEARANCE,
      ),
    ];
    const gap = DIAL_CLEARANCE + 6;
    const candidates = [
      [cx, y0 - gap],
      [x1 + gap, cy],
      [x0 - gap, cy],
      [cx, y1 + gap + 20],
    ];
    const [x, y] = clampToWorkspace(
      candidates.find((position) => String(clampToWorkspace(position)) === String(position)) ?? candidates[1],
    );
    Object.assign(dial.style, { left: `${x}px`, top: `${y}px` });
  }

  function updateDial(object) {
    dial.hidden = !object || Boolean(object.position && !object.box);
    if (dial.hidden) return;
    if (!isDialActive) positionDial(object.box ?? [0.5, 0.5, 0.5, 0.5]);
    const [x, y] = getRingPoint(object.azimuth ?? 0);
    dial.querySelector(".knob").setAttribute("transform", `translate(${x} ${y})`);
    dial.querySelector("output").value =
      object.azimuth === undefined
        ? "any way"
        : `${Object.keys(directions)[getDirectionIndex(object.azimuth)]} ${Math.round(object.azimuth)}°`;
    drawAxes(dial.querySelector(".axes"), object, 22);
  }

  function render() {
    const { scene, state } = store;
    const [width, height] = (hasFixedSize(scene)
      ? (scene.image?.size ?? [scene.layout.aspect ?? 1, 1])
      : state.validation.size) ?? [1, 1];
    stage.style.setProperty("--aspect", width / height);
    stage.classList.toggle("boxes-hidden", !state.showBoxes);
    getElement("image").dataset.name = scene.image?.name ?? "";
    showImage(
      getElement("image"),
      scene.image &&
        (scene.image.name === state.latestResult?.name ? state.latestResult.url : getImageUrl(scene.image)),
    );
    showImage(getElement("guide"), state.guideUrl);
    syncChildren(boxes, store.displayedObjects, createBox, updateBox);
    syncChildren(getElement("cuboids"), store.displayedObjects, createCuboid, updateCuboid);
    updateDial(store.selectedObject);
  }

  function toCanvasPoint(event) {
    const { left, top, width, height } = stage.getBoundingClientRect();
    return [(event.clientX - left) / width, (event.clientY - top) / height];
  }

  /** Return the pointermove handler for the drag that starts with `downEvent`. */
  function createDragHandler(downEvent) {
    if (dial.contains(downEvent.target)) return createDialHandler(downEvent);
    const start = toCanvasPoint(downEvent);
    const node = downEvent.target.closest(".box");
    (node ?? stage).focus(POINTER_FOCUS_OPTIONS);
    selectObject(node?.itemId ?? null);
    if (!node) {
      const initialScene = store.scene;
      let createdObject;
      return (event) => {
        const box = computeBoundingBox(start, toCanvasPoint(event));
        if (!box) return;
        const object = createObject(initialScene, store.config, store.displayedCamera, box);
        if (createdObject) return store.previewObjectChange(createdObject.id, { ...object, id: createdObject.id });
        createdObject = object;
        store.setState({ draft: withAddedObject(store.scene, object), selected: object.id });
      };
    }
    const [object, { edges }] = [store.selectedObject, downEvent.target];
    return (event) => {
      const shift = toCanvasPoint(event).map((value, axis) => value - start[axis]);
      const changes = edges
        ? { box: resizeBox(object.box, edges, ...shift) }
        : dragObject(object, store.displayedCamera, ...shift);
      store.previewObjectChange(object.id, changes);
    };
  }

  function createDialHandler(downEvent) {
    stage.focus(POINTER_FOCUS_OPTIONS);
    isDialActive = true;
    const initialObject = store.selectedObject;
    if (downEvent.target.matches(".trackball")) {
      return (event) => {
        const [dx, dy] = [event.clientX - downEvent.clientX, event.clientY - downEvent.clientY];
        store.previewObjectChange(
          initialObject.id,
          rotateObject(initialObject, downEvent.altKey ? [0, 0, -dx] : [-dx, dy / 2, 0]),
        );
      };
    }
    const { left, top, width, height } = dial.getBoundingClientRect();
    const updateAzimuth = (event) => {
      const bearing = Math.atan2(left + width / 2 - event.clientX, event.clientY - top - height / 2) / toRadians(1);
      const step = event.shiftKey ? 45 : 1;
      store.previewObjectChange(
        initialObject.id,
        setAzimuth(initialObject, wrapAzimuth(Math.round(bearing / step) * step)),
      );
    };
    updateAzimuth(downEvent);
    return updateAzimuth;
  }

  listenForDrags(workspace, createDragHandler, ({ pointerType }) => {
    const hasNewObject = store.objects.length > store.state.scene.layout.objects.length;
    isDialActive = false;
    store.commit();
    // Focus the caption of a new box, so that typed characters do not trigger the rotation shortcuts.
    if (hasNewObject && pointerType === "mouse") getElement("caption").select();
  });
  boxes.ondblclick = () => getElement("caption").select();
  store.addEventListener("change", render);
  new ResizeObserver(render).observe(workspace);
}
