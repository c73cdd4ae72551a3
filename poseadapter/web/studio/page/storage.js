// State persistence. Each tab uses sessionStorage, and a new tab starts from the latest state in localStorage.

import { fromImage, fromLayout } from "./scene.js";

const PERSISTENT_KEYS = [
  "scene",
  "history",
  "past",
  "future",
  "selected",
  "live",
  "showBoxes",
  "showGuide",
  "turntableUrl",
];

const getStorageKey = (version, model) => `poseadapter/${version}/${model}`;

function readStoredJson(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name) ?? localStorage.getItem(name));
  } catch {
    return null;
  }
}

export function loadState(model) {
  const version1State = readStoredJson(getStorageKey(1, model));
  return readStoredJson(getStorageKey(2, model)) ?? (version1State && migrateVersion1(version1State));
}

export function saveState(model, fullState) {
  const candidates = [
    Object.fromEntries(PERSISTENT_KEYS.map((key) => [key, fullState[key]])),
    { scene: fullState.scene },
  ];
  for (const storage of [sessionStorage, localStorage]) {
    for (const state of candidates) {
      try {
        storage.setItem(getStorageKey(2, model), JSON.stringify(state));
        break;
      } catch {
        // The storage quota is exceeded. Retry with only the scene.
      }
    }
  }
}

/** Convert version 1 state. It has no `isPhoto` flag, so every edit source is treated as a photo. */
function migrateVersion1({ scene, history = [], past = [], future = [], live, guides = true }) {
  function migrateImage({ name, layout, settings, source }) {
    const sourceImage = source && { ...source, settings, source: null, isPhoto: true };
    return { name, layout, settings, source: sourceImage ?? null, isPhoto: Boolean(source), isEdit: Boolean(source) };
  }
  function migrateScene({ layout, settings, picture: storedImage, source }) {
    const baseScene = fromLayout(layout, settings);
    if (source)
      return {
        ...baseScene,
        source: migrateImage({ source, settings }).source,
        image: storedImage?.layout ? migrateImage(storedImage) : null,
        isPhoto: true,
      };
    if (storedImage && !storedImage.layout)
      return fromImage({ name: storedImage.name, layout, settings, source: null, isPhoto: true });
    // Version 1 could mutate the layout of the scene's image together with the scene. The history entry is intact.
    const historyImage = history.find(({ name }) => name === storedImage?.name);
    return { ...baseScene, image: historyImage ? migrateImage(historyImage) : null };
  }
  const state = {
    scene: migrateScene(scene),
    history: history.map(migrateImage),
    past: past.map(migrateScene),
    future: future.map(migrateScene),
  };
  return { ...state, showBoxes: guides, ...(live !== undefined && { live }) };
}
