// Draws an object's three axes in the same style as the Python overlays.

import { createSvgElement } from "./dom.js";
import { computeScreenAxes } from "./geometry.js";

const AXIS_COLORS = ["#e5232b", "#1faa3c", "#2459e6"]; // front, left and up

/** Return SVG axes of `length` from the origin. A hollow tip points away from the viewer. */
export function createAxisShapes({ azimuth, polar, rotation }, length) {
  const axes = azimuth === undefined ? [] : computeScreenAxes(azimuth, polar, rotation);
  const backToFront = [...axes.entries()].sort(([, a], [, b]) => a[2] - b[2]);
  return backToFront.flatMap(([axis, [x, y, depth]]) => {
    const [x2, y2, stroke] = [x * length, y * length, AXIS_COLORS[axis]];
    const tip = { cx: x2, cy: y2, r: axis ? 2 : 3.6, stroke, fill: depth < -0.01 ? "white" : stroke };
    const line = createSvgElement("line", { x2, y2, stroke, "data-axis": axis });
    return [createSvgElement("line", { x2, y2, class: "halo" }), line, createSvgElement("circle", tip)];
  });
}
