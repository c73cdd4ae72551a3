// The plan view: a 3D scene from above, with +x right and +y up. Its SVG coordinates are pixels.

import { createSvgElement, getElement, setAttributes, syncChildren } from "/static/dom.js";
import { toRadians } from "/static/geometry.js";
import { listenForDrags } from "./drag.js";
import { getRay, roundPoint, setHeading, UNIT_SIZE } from "./pose.js";
import { is3d, withCamera } from "./scene.js";

const PADDING = 44; // pixels around the scene, for the handles and labels
const KNOB_OFFSET = 16; // pixels from an object's front to its knob
const MIN_FOOTPRINT = 10; // pixels
const MIN_GRID_SPACING = 18; // pixels

export function mountPlanView(store) {
  const [container, svg] = [getElement("plan-view"), getElement("plan-view").querySelector("svg")];
  const select = (selector) => svg.querySelector(selector);
  const { box_colours } = store.config;
  let viewport = null; // the world point at the centre, the size and the scale, which are fixed during a drag
  let isDragging = false;

  function fitViewport(objects, camera) {
    const { width, height } = svg.getBoundingClientRect();
    const circles = [
      ...objects.map(({ position, size = UNIT_SIZE }) => [position, Math.hypot(size[0], size[1]) / 2]),
      ...[camera.position, camera.target].filter(Boolean).map((point) => [point, 0]),
    ];
    const ranges = [0, 1].map((axis) => [
      Math.min(...circles.map(([point, radius]) => point[axis] - radius)),
      Math.max(...circles.map(([point, radius]) => point[axis] + radius)),
    ]);
    const scales = ranges.map(([min, max], axis) => Math.max([width, height][axis] - 2 * PADDING, 1) / (max - min));
    const scale = Math.min(...scales);
    return { width, height, centre: ranges.map(([min, max]) => (min + max) / 2), scale: isFinite(scale) ? scale : 50 };
  }

  function toPixels([x, y]) {
    const { width, height, centre, scale } = viewport;
    return [width / 2 + (x - centre[0]) * scale, height / 2 - (y - centre[1]) * scale];
  }

  function toWorldPoint({ clientX, clientY }) {
    const [{ left, top }, { width, height, centre, scale }] = [svg.getBoundingClientRect(), viewport];
    return [centre[0] + (clientX - left - width / 2) / scale, centre[1] - (clientY - top - height / 2) / scale];
  }

  function createFootprint() {
    const [node, body] = [createSvgElement("g", { class: "footprint" }), createSvgElement("g", {})];
    body.append(createSvgElement("rect", {}), createSvgElement("line", {}));
    body.append(createSvgElement("circle", { class: "knob", r: 7 }));
    node.append(body, createSvgElement("text", {}));
    return node;
  }

  function updateFootprint(node, { id, position, heading = 0, size = UNIT_SIZE, caption, colour }) {
    const [body, label] = node.children;
    const [rect, line, knob] = body.children;
    const [length, width] = size.map((side) => Math.max(side * viewport.scale, MIN_FOOTPRINT));
    const knobX = length / 2 + KNOB_OFFSET;
    node.style.setProperty("--colour", colour);
    node.classList.toggle("selected", id === store.state.selected);
    setAttributes(node, { transform: `translate(${toPixels(position)})` });
    setAttributes(body, { transform: `rotate(${-heading})` });
    setAttributes(rect, { x: -length / 2, y: -width / 2, width: length, height: width });
    setAttributes(line, { x1: length / 2, x2: knobX });
    setAttributes(knob, { cx: knobX });
    // The label is on the side that the knob is not on.
    setAttributes(label, { y: (Math.sin(toRadians(heading)) > 0 ? 1 : -1) * (Math.hypot(length, width) / 2 + 8) });
    label.textContent = caption;
  }

  function drawGrid() {
    const { width, height, scale } = viewport;
    const metres = 10 ** Math.ceil(Math.log10(MIN_GRID_SPACING / scale));
    const spacing = metres * scale;
    const [x, y] = toPixels([0, 0]).map((value) => (value % spacing) - spacing);
    const getOffsets = (length) => Array.from({ length: length / spacing + 4 }, (_, index) => index * spacing);
    const lines = [
      ...getOffsets(width).map((offset) => `M${x + offset} 0V${height}`),
      ...getOffsets(height).map((offset) => `M0 ${y + offset}H${width}`),
    ];
    setAttributes(select(".grid"), { d: lines.join("") });
    container.querySelector("figcaption").textContent = `From above. A square is ${Number(metres.toPrecision(1))} m.`;
  }

  function drawCamera(camera) {
    const [position, target] = [camera.position, camera.target ?? camera.position].map(toPixels);
    const angle = Math.atan2(target[1] - position[1], target[0] - position[0]) / toRadians(1);
    // The wedge is spanned by the rays through the middle of the image's left and right edges.
    const wedge = (camera.rays ? [0, 1] : []).map((u) => {
      const [dx, dy] = getRay(camera, [u, 0.5]).map((value) => value * 10 * viewport.height);
      return [position[0] + dx, position[1] - dy];
    });
    setAttributes(select(".frustum"), { points: [position, ...wedge].join(" ") });
    setAttributes(select(".optical-axis"), { points: [position, target].join(" ") });
    setAttributes(select(".camera"), { transform: `translate(${position}) rotate(${angle})` });
    setAttributes(select(".target"), { transform: `translate(${target})` });
  }

  function render() {
    container.hidden = !is3d(store.scene);
    if (container.hidden) return;
    const objects = store.displayedObjects
      .map((object, index) => ({ ...object, colour: box_colours[index % box_colours.length] }))
      .filter(({ position }) => position);
    if (!isDragging) viewport = fitViewport(objects, store.displayedCamera);
    svg.classList.toggle("camera-locked", Boolean(store.scene.source));
    drawGrid();
    drawCamera(store.displayedCamera);
    // Smaller footprints are drawn last, so that a cup on a table can be dragged.
    const getArea = ({ size = UNIT_SIZE }) => size[0] * size[1];
    objects.sort((a, b) => getArea(b) - getArea(a));
    syncChildren(select(".footprints"), objects, createFootprint, updateFootprint);
  }

  function createDragHandler(downEvent) {
    const { target } = downEvent;
    const [start, camera] = [toWorldPoint(downEvent), store.displayedCamera];
    function translatePoint([x, y, z], event) {
      const [pointerX, pointerY] = toWorldPoint(event);
      return [...roundPoint([x + pointerX - start[0], y + pointerY - start[1]]), z];
    }
    isDragging = true;
    getElement("stage").focus({ preventScroll: true, focusVisible: false });
    if (target.closest(".camera"))
      return (event) =>
        store.previewScene(withCamera(store.scene, { position: translatePoint(camera.position, event) }));
    if (target.closest(".target") && camera.target)
      return (event) => store.previewScene(withCamera(store.scene, { look_at: translatePoint(camera.target, event) }));
    store.setPersistentState({ selected: target.closest(".footprint")?.itemId ?? null });
    if (!store.selectedObject) return null;
    const { id, position } = store.selectedObject;
    if (!target.matches(".knob"))
      return (event) => store.previewObjectChange(id, { position: translatePoint(position, event) });
    return (event) => {
      const [[x, y], step] = [toWorldPoint(event), event.shiftKey ? 45 : 1];
      const heading = Math.atan2(y - position[1], x - position[0]) / toRadians(1);
      store.previewObjectChange(id, setHeading(Math.round(heading / step) * step));
    };
  }

  listenForDrags(svg, createDragHandler, () => ((isDragging = false), store.commit()));
  store.addEventListener("change", render);
  new ResizeObserver(render).observe(container);
}
