// Keeps the server's projection of the 3D objects in sync with the displayed scene, also during a drag.

import { isDeepEqual } from "/static/state.js";
import { RequestChannel } from "./request-channel.js";
import { is3d } from "./scene.js";

const GEOMETRY_KEYS = ["name", "caption", "category", "position", "size", "heading", "pitch", "roll", "look_at"];

function buildProjectionInputs({ layout: { camera, width, height, aspect, objects } }) {
  const placedObjects = objects.filter(({ position }) => position);
  const getGeometry = (object) => Object.fromEntries(GEOMETRY_KEYS.map((key) => [key, object[key]]));
  return {
    ids: placedObjects.map(({ id }) => id),
    body: { camera, frame: { width, height, aspect }, objects: placedObjects.map(getGeometry) },
  };
}

export function mountProjection(store) {
  const channel = new RequestChannel(store, "projection");
  let requestedInputs = null;

  // A request in flight is not aborted, since a continuous drag would then never get a response.
  store.addEventListener("change", () => {
    if (channel.busy || !is3d(store.scene)) return;
    const inputs = buildProjectionInputs(store.scene);
    if (isDeepEqual(inputs, requestedInputs)) return;
    requestedInputs = inputs;
    const task = async (send) => {
      const { camera, objects } = await send("/studio/project", inputs.body);
      const objectsById = Object.fromEntries(inputs.ids.map((id, index) => [id, objects[index]]));
      store.setState({ projection: { camera, objects: objectsById } });
    };
    channel.run(task, () => {}); // validation reports the cause, and the previous projection stays
  });
  store.addEventListener("serverchange", () => (requestedInputs = null));
}
