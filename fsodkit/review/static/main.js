// The entry point: connects the controls, and loads the first scene.

import "./keyboard.js";
import "./panels.js";
import { getElement, showBusy, showToast } from "./dom.js";
import { editEvents, history, redoEdit, undoEdit } from "./edits.js";
import { enqueue, loadScene, loadStatus, pollStatus, request, send, state, update } from "./store.js";
import { fitScene, map } from "./viewer.js";
import * as workflow from "./workflow.js";

const PLOT_INCREMENT = 10;
const CLOSE_SAMPLE_QUESTION =
  "The checked plots become training data, so they can no longer validate a count: you will need to draw new plots. " +
  "Corrections in unconfirmed plots are discarded. Export first to keep the present estimate. Close the sample?";

let isThresholdQueued = false;

function listen(id, type, handler) {
  getElement(id).addEventListener(type, (event) => {
    if (type === "submit") event.preventDefault();
    handler(event);
  });
}

function addClass() {
  const input = getElement("class-name");
  const name = input.value;
  input.value = "";
  input.blur();
  enqueue(async () => {
    await request("POST", "classes", { name });
    await loadScene();
    const label = state.scene.classes.findIndex((entry) => entry.name === name.trim());
    if (label >= 0) update({ label, tool: "add" });
  });
}

function renameClass() {
  const oldName = state.scene.classes[state.label].name;
  const name = prompt("Class name", oldName);
  if (name) send("POST", "classes", { name, oldName });
}

function setThreshold(minScore) {
  update({ minScore });
  if (isThresholdQueued) return;
  isThresholdQueued = true;
  enqueue(async () => {
    isThresholdQueued = false;
    await request("POST", "threshold", { minScore: state.minScore });
    await loadScene();
  });
}

function startFind() {
  enqueue(async () => {
    await request("POST", "find");
    update({ proposal: null });
    await loadStatus();
  });
}

function closeSample() {
  if (!confirm(CLOSE_SAMPLE_QUESTION)) return;
  history.undo.length = history.redo.length = 0;
  send("DELETE", "sample");
  workflow.goToStep(3);
}

async function exportResults() {
  await request("POST", "export", { suffix: getElement("export-format").value, geometry: getElement("export-geometry").value });
  await loadStatus();
}

listen("scene", "change", ({ target }) => {
  const image = target.selectedIndex;
  enqueue(() => loadScene(image));
  target.blur();
});
listen("previous-scene", "click", () => workflow.goToScene(-1));
listen("next-scene", "click", () => workflow.goToScene(1));
listen("class-form", "submit", addClass);
listen("classes", "click", ({ target }) => target.closest("td") && update({ label: target.closest("tr").sectionRowIndex }));
listen("classes", "dblclick", ({ target }) => target.closest("td") && renameClass());
listen("threshold", "input", ({ target }) => setThreshold(target.valueAsNumber));
listen("find", "click", startFind);
listen("retrain", "click", startFind);
listen("cancel-job", "click", ({ target }) => showBusy(target, request("DELETE", "job").catch((error) => showToast(error.message))));
listen("propose", "click", workflow.proposeArea);
listen("confirm-area", "click", workflow.confirmFocus);
listen("show-changes", "change", ({ target }) => update({ showsChanges: target.checked }));
listen("sample-form", "submit", () => showBusy(getElement("draw-sample"), workflow.drawSample(getElement("plot-count").valueAsNumber)));
listen("extend-sample", "click", ({ target }) => showBusy(target, workflow.drawSample(Math.min(state.scene.plots.length + PLOT_INCREMENT, getElement("plot-count").max))));
listen("plots", "click", ({ target }) => target.value && enqueue(() => workflow.showPlot(Number(target.value))));
listen("confirm-plot", "click", workflow.confirmFocus);
listen("close-sample", "click", closeSample);
listen("export", "click", ({ target }) => showBusy(target, enqueue(exportResults)));
listen("undo", "click", undoEdit);
listen("redo", "click", redoEdit);
listen("zoom-in", "click", () => map.zoomIn());
listen("zoom-out", "click", () => map.zoomOut());
listen("fit", "click", fitScene);
for (const button of document.querySelectorAll("[data-tool]")) {
  button.addEventListener("click", () => workflow.selectTool(button.dataset.tool));
}
for (const button of document.querySelectorAll(".step h2 button, [data-go-to-step]")) {
  button.addEventListener("click", () => workflow.goToStep(Number(button.dataset.goToStep ?? button.closest(".step").dataset.step)));
}
editEvents.addEventListener("saved", ({ detail: box }) => workflow.refreshEstimateAt(box));
addEventListener("beforeunload", (event) => state.pendingCount && event.preventDefault());

try {
  state.project = await request("GET", "project");
  await loadScene(0);
  if (!state.project.isGeoreferenced) getElement("export-format").value = ".csv";
  if (!state.scene.classes.length) getElement("class-name").focus();
  workflow.goToStep(!state.scene.round ? 1 : state.scene.plots.length ? 4 : 3);
  pollStatus();
} catch (error) {
  showToast(error.message);
}
