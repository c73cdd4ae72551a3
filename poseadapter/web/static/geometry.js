// Box operations, and a port of layout/geometry.py that a browser test compares with the original.

const MIN_SIDE = 0.02;

export const toRadians = (degrees) => (degrees * Math.PI) / 180;
export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
export const wrapAzimuth = (azimuth) => ((azimuth % 360) + 360) % 360;
export const wrapRotation = (rotation) => 180 - wrapAzimuth(180 - rotation);
export const getDirectionIndex = (azimuth) => Math.floor(wrapAzimuth(azimuth + 22.5) / 45);
export const roundToDigits = (value, digits = 3) => Number(value.toFixed(digits));

/** Return the front, left and up axes, each as [right, down, towards the viewer]. */
export function computeScreenAxes(azimuth, polar = 0, rotation = 0) {
  const [[ca, sa], [cp, sp], [cr, sr]] = [azimuth, polar, rotation].map((angle) => [
    Math.cos(toRadians(angle)),
    Math.sin(toRadians(angle)),
  ]);
  const unrotatedAxes = [
    [-sa, sp * ca, cp * ca],
    [ca, sp * sa, cp * sa],
    [0, -cp, sp],
  ];
  return unrotatedAxes.map(([x, y, z]) => [cr * x + sr * y, cr * y - sr * x, z]);
}

/** Return an object's angles plus the deltas, rounded and limited to their ranges. */
export function rotateAngles({ azimuth = 0, polar = 0, rotation = 0 }, [azimuthDelta, polarDelta, rotationDelta]) {
  return {
    azimuth: wrapAzimuth(Math.round(azimuth + azimuthDelta)),
    polar: clamp(Math.round(polar + polarDelta), -90, 90),
    rotation: wrapRotation(Math.round(rotation + rotationDelta)),
  };
}

/** Return the box translated by (`dx`, `dy`), clamped to the canvas without resizing. */
export function translateBox([x0, y0, x1, y1], dx, dy) {
  [dx, dy] = [clamp(dx, -x0, 1 - x1), clamp(dy, -y0, 1 - y1)];
  return [x0 + dx, y0 + dy, x1 + dx, y1 + dy].map((value) => roundToDigits(value));
}

/** Return the box with `edges` (compass letters) shifted by (`dx`, `dy`). Each side stays at least `MIN_SIDE` long. */
export function resizeBox([x0, y0, x1, y1], edges, dx, dy) {
  if (edges.includes("w")) x0 = clamp(x0 + dx, 0, x1 - MIN_SIDE);
  if (edges.includes("e")) x1 = clamp(x1 + dx, x0 + MIN_SIDE, 1);
  if (edges.includes("n")) y0 = clamp(y0 + dy, 0, y1 - MIN_SIDE);
  if (edges.includes("s")) y1 = clamp(y1 + dy, y0 + MIN_SIDE, 1);
  return [x0, y0, x1, y1].map((value) => roundToDigits(clamp(value, 0, 1)));
}

/** Return the bounding box of two points, or null if a side is shorter than `MIN_SIDE`. */
export function computeBoundingBox([ax, ay], [bx, by]) {
  const box = [Math.min(ax, bx), Math.min(ay, by), Math.max(ax, bx), Math.max(ay, by)];
  const [x0, y0, x1, y1] = box.map((value) => roundToDigits(clamp(value, 0, 1)));
  return x1 - x0 >= MIN_SIDE && y1 - y0 >= MIN_SIDE ? [x0, y0, x1, y1] : null;
}
