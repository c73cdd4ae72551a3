// Pose changes of 2.5D and 3D objects. Each function takes a displayed object, which includes its projection, and
// returns the changes to its layout keys.

import { resizeBox, rotateAngles, roundToDigits, translateBox, wrapRotation } from "/static/geometry.js";

const BOX_STEP = 0.01;
const POSITION_STEP = 0.05; // a fraction of the object's longest side
export const UNIT_SIZE = [1, 1, 1];

export const roundPoint = (point) => point.map((value) => roundToDigits(value));
export const setHeading = (heading) => ({ heading: wrapRotation(Math.round(heading)), look_at: undefined });

/** Return the world direction of the viewing ray through the image point (`u`, `v`). */
export const getRay = ({ rays }, [u, v]) => rays.map(([a, b, c]) => a * u + b * v + c);

/** Return the point at height `z` that the displayed `camera` sees at `imagePoint`, or null if there is none. */
export function findPointAtHeight(camera, imagePoint, z) {
  if (!camera.rays) return null;
  const ray = getRay(camera, imagePoint);
  const distance = (z - camera.position[2]) / ray[2];
  if (!(distance > 0 && Number.isFinite(distance))) return null;
  return [...roundPoint([0, 1].map((axis) => camera.position[axis] + distance * ray[axis])), z];
}

/** Move `object` by (`dx`, `dy`) in the image. A 3D object keeps its height, and stops at the horizon. */
export function dragObject(object, camera, dx, dy) {
  if (!object.position) return { box: translateBox(object.box, dx, dy) };
  const [u, v] = object.base_point ?? [];
  const position = findPointAtHeight(camera, [u + dx, v + dy], object.position[2]);
  return position ? { position } : {};
}

/** Move or resize `object` by one step right and down: in the image, or for a 3D object in the plan view. */
export function nudgeObject({ box, position, size = UNIT_SIZE }, [right, down], isResize) {
  if (!position) {
    const shift = [right * BOX_STEP, down * BOX_STEP];
    return box ? { box: isResize ? resizeBox(box, "se", ...shift) : translateBox(box, ...shift) } : {};
  }
  if (isResize) return { size: roundPoint(size.map((side) => side * (1 + POSITION_STEP) ** (right - down))) };
  const step = POSITION_STEP * Math.max(...size);
  return { position: roundPoint([position[0] + right * step, position[1] - down * step, position[2]]) };
}

/** Rotate `object` by deltas of its azimuth, polar and rotation, which turn, pitch and roll a 3D object. */
export function rotateObject(object, deltas) {
  if (!object.position) return rotateAngles(object, deltas);
  const [{ heading = 0, pitch = 0, roll = 0 }, [turn, tilt, spin]] = [object, deltas];
  return {
    ...(turn && setHeading(heading - turn)),
    ...(tilt && { pitch: wrapRotation(Math.round(pitch - tilt)) }),
    ...(spin && { roll: wrapRotation(Math.round(roll + spin)) }),
  };
}

export function setAzimuth({ position, projectedHeading, azimuth: projectedAzimuth }, azimuth) {
  if (!position) return { azimuth };
  return projectedAzimuth === undefined ? {} : setHeading(projectedHeading + projectedAzimuth - azimuth);
}
