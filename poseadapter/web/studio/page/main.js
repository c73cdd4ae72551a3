// The entry point: mounts the components and binds the buttons.

import { sendRequest } from "/static/api.js";
import { getElement, downloadFile, createElement, syncChildren } from "/static/dom.js";
import { isDeepEqual } from "/static/state.js";
import { mountCanvas } from "./canvas.js";
import { mountFilePanel } from "./file-panel.js";
import { FileController } from "./files.js";
import { GenerationController } from "./generation.js";
import { mountKeyboard } from "./keyboard.js";
import { mountPanel } from "./panel.js";
import { mountPlanView } from "./plan-view.js";
import { mountProjection } from "./projection.js";
import * as scenes from "./scene.js";
import { mountStatus } from "./status.js";
import { Store } from "./store.js";
import { TaskController } from "./tasks.js";
import { mountWorldPanel } from "./world-panel.js";

const store = new Store(await sendRequest("/studio/about"));
const [generation, tasks, files] = [
  new GenerationController(store),
  new TaskController(store),
  new FileController(store),
];
mountFilePanel(store, files);
for (const mount of [
  mountProjection,
  mountPlanView,
  mountCanvas,
  mountPanel,
  mountWorldPanel,
  mountKeyboard,
  mountStatus,
  mountButtons,
  mountFiles,
  mountHistory,
])
  mount(store);
getElement("model").textContent = store.config.model;
getElement("image").onerror = () => store.scene.image && generation.handleImageError(store.scene.image);
addEventListener("pagehide", () => store.state.draft && store.persistState());
generation.refresh();
document.body.classList.add("ready");

function mountButtons() {
  function addObject(object) {
    store.setState({ selected: object.id });
    store.commit(scenes.withAddedObject(store.scene, object));
    (document.querySelector(".box.selected:not([hidden])") ?? getElement("stage")).focus();
  }

  const actions = {
    add() {
      addObject(scenes.createObject(store.scene, store.config, store.displayedCamera));
      getElement("caption").select(); // typed characters must not trigger shortcuts
    },
    duplicate() {
      const object = store.objects.find(({ id }) => id === store.state.selected);
      addObject(scenes.duplicateObject(object, store.selectedObject.size));
    },
    "toggle-3d": () => tasks.convertLayout(!scenes.is3d(store.scene)),
    delete: () => (
      store.commit(scenes.withoutObject(store.scene, store.selectedObject, store.displayedCamera.target)),
      getElement("stage").focus()
    ),
    forward: () => tasks.changeDepthOrder(store.selectedObject.id, true),
    backward: () => tasks.changeDepthOrder(store.selectedObject.id, false),
    undo: () => store.undo(),
    redo: () => store.redo(),
    generate: () => (store.commit(), generation.generateImage()),
    turntable: () => tasks.generateTurntable(),
    "show-turntable": () => tasks.showTurntable(),
    cancel: () => (
      (tasks.jobChannel.busy ? tasks.jobChannel : generation.imageChannel).cancel(),
      store.showNotice("Cancelled.")
    ),
    "close-photo": () => store.loadScene(scenes.fromLayout(store.scene.layout, store.scene.settings)),
    async edit() {
      store.commit();
      const { id, source } = store.scene;
      await generation.waitUntilIdle(); // edit the pending image, not the outdated one
      const { scene } = store;
      if (scene.id !== id || scene.source !== source) return;
      if (source || scene.image) store.commit(source ? scenes.stopEditing(scene) : scenes.startEditing(scene));
    },
  };
  for (const [id, action] of Object.entries(actions)) getElement(id).onclick = action;

  const checkboxes = [
    ["live", "live", () => generation.refresh()],
    ["show-boxes", "showBoxes"],
    ["show-guide", "showGuide", () => generation.previewGuide()],
  ];
  for (const [id, key, onChange] of checkboxes) {
    getElement(id).checked = store.state[key];
    getElement(id).onchange = () => (store.setPersistentState({ [key]: getElement(id).checked }), onChange?.());
  }
  getElement("planner").onsubmit = (event) => (
    event.preventDefault(),
    tasks.planLayout(getElement("instruction").value)
  );
  getElement("detector").onsubmit = (event) => (
    event.preventDefault(),
    tasks.detectObjects(getElement("categories").value)
  );

  store.addEventListener("change", () => {
    const { past, future, draft, busy, scene } = store.state;
    getElement("undo").disabled = !past.length && !draft;
    getElement("redo").disabled = !future.length;
    getElement("edit").disabled = !scene.image && !scene.source;
    getElement("edit").ariaPressed = Boolean(scene.source);
    getElement("close-photo").hidden = !scene.isPhoto;
    getElement("show-turntable").hidden = !store.state.turntableUrl;
    getElement("detector").hidden = !scenes.isAnnotatingPhoto(scene);
    getElement("planner").hidden = scenes.hasFixedSize(scene);
    getElement("plan").disabled = getElement("detect").disabled = Boolean(busy.task);
    getElement("turntable").disabled = Boolean(busy.task) || scenes.hasFixedSize(scene);
    getElement("forward").disabled = getElement("backward").disabled =
      scene.layout.objects.length < 2 || scenes.is3d(scene);
    getElement("toggle-3d").ariaPressed = scenes.is3d(scene);
    getElement("toggle-3d").disabled = Boolean(scene.source);
  });
}

function mountFiles() {
  const [exampleSelect, fileInput, body] = [getElement("examples"), getElement("file"), document.body];
  const { examples } = store.config;
  exampleSelect.append(...examples.map(({ name }, index) => new Option(name, index)));
  exampleSelect.onchange = () =>
    store.loadScene(scenes.fromLayout(examples[exampleSelect.value].layout, scenes.getReusableSettings(store.scene)));
  getElement("clear").onclick = () => {
    const { background, camera } = store.scene.layout;
    const fixedCamera = scenes.is3d(store.scene) ? { ...camera, look_at: store.displayedCamera.target } : undefined;
    store.loadScene(scenes.withCanvasSizeOf(store.scene, { background, camera: fixedCamera }));
  };
  getElement("open").onclick = () => fileInput.click();
  fileInput.onchange = () => {
    if (fileInput.files.length) files.openFiles([...fileInput.files]);
    fileInput.value = "";
  };
  body.ondragover = (event) => event.preventDefault();
  body.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    files.openFiles([...event.dataTransfer.files]);
  };
  getElement("save-layout").onclick = () => tasks.saveLayout();
  getElement("save-image").onclick = () => downloadFile(scenes.getImageUrl(store.scene.image), "image.png");
  getElement("copy-command").onclick = () => tasks.copyCommand();

  store.addEventListener("change", () => {
    const { layout, image } = store.state.scene;
    // Keep the example selected while the scene equals it, so that the arrow keys continue from it.
    const index = examples.findIndex((example) => isDeepEqual(example.layout, scenes.toFileLayout(layout)));
    if (exampleSelect.selectedIndex !== index + 1) exampleSelect.selectedIndex = index + 1;
    getElement("save-image").disabled = !image;
    getElement("copy-command").disabled = !image || image.isPhoto || Boolean(image.isEdit);
  });
}

function mountHistory() {
  function createThumbnail({ image }) {
    const thumbnail = createElement("img", { loading: "lazy", onerror: () => generation.handleImageError(image) });
    return createElement("button", { title: "Restore this image and its layout" }, thumbnail);
  }

  function updateThumbnail(button, { image }) {
    if (!button.firstChild.src) button.firstChild.src = scenes.getImageUrl(image);
    button.firstChild.alt = image.layout.objects.map(({ caption }) => caption).join(", ") || "An image with no boxes";
    button.onclick = () => store.loadScene(scenes.fromImage(image));
    button.ariaPressed = image.name === store.scene.image?.name;
  }

  store.addEventListener("change", () => {
    syncChildren(
      getElement("history"),
      store.state.history.map((image) => ({ id: image.name, image })),
      createThumbnail,
      updateThumbnail,
    );
  });
}
