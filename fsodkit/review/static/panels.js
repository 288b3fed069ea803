// Renders the header, the sidebar and the toolbar from the state.

import { drawHistogram, drawInterval } from "./charts.js";
import { createElement, formatCount, formatPlural, getClassColour, getElement } from "./dom.js";
import { history, listCentredIn } from "./edits.js";
import { getCurrentPlot, state, subscribe } from "./store.js";

const TOOL_HINTS = {
  pan: "Drag to pan. Click an object to select it, then drag it or its corners.",
  add: "Drag a box, or click an object's centre. Right-click rejects. Right-drag or Space pans.",
  reject: "Click a false detection, or drag over several. Click the background to mark it as no object.",
  area: "Drag over an area in which every box is right and none is missing. Click an area and press Delete to remove it.",
};

const renderedKeys = new Map();

function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

/** Rebuild the children of `element` only if `key` has changed, so that a click in progress is not lost. */
function renderChildren(element, key, createChildren) {
  const json = JSON.stringify(key);
  if (renderedKeys.get(element) !== json) element.replaceChildren(...createChildren());
  renderedKeys.set(element, json);
}

function renderHeader() {
  const { images, editsPath } = state.project;
  const { image } = state.scene;
  renderChildren(getElement("scene"), null, () => images.map(({ name }) => new Option(name)));
  getElement("scene").selectedIndex = image;
  for (const [id, offset] of [["previous-scene", -1], ["next-scene", 1]]) {
    Object.assign(getElement(id), { disabled: !images[image + offset], hidden: images.length === 1 });
  }
  const position = images.length > 1 ? `${image + 1} of ${formatCount(images.length)} · ` : "";
  setText("scene-size", `${position}${formatCount(images[image].width)} × ${formatCount(images[image].height)} px`);
  const status = state.pendingCount ? "Saving to" : "Saved in";
  Object.assign(getElement("save-status"), {
    textContent: state.isConnected ? `${status} ${editsPath.split(/[\\/]/).at(-1)}` : "Disconnected: run fsodkit review again",
    className: state.isConnected ? "" : "error",
    title: editsPath,
  });
  document.body.dataset.pending = state.pendingCount;
}

function renderClasses() {
  const { classes, round } = state.scene;
  const body = getElement("classes").tBodies[0];
  getElement("classes").hidden = !classes.length;
  getElement("class-form").hidden = state.step > 1 && classes.length > 0;
  renderChildren(body, [classes, Boolean(round)], () =>
    classes.map(({ name, exampleCount, pendingCount }, label) => {
      const swatch = createElement("span", { className: "swatch" }, label < 9 ? label + 1 : "·");
      swatch.style.background = getClassColour(label);
      const counts = [formatCount(exampleCount), round ? formatCount(pendingCount) : "–"];
      return createElement("tr", {}, createElement("td", {}, swatch, name), ...counts.map((text) => createElement("td", {}, text)));
    }),
  );
  for (const row of body.rows) row.classList.toggle("active", row.sectionRowIndex === state.label);
  getElement("threshold-panel").hidden = !round || state.step === 4;
  getElement("threshold").value = state.minScore;
  setText("threshold-value", state.minScore.toFixed(2));
  drawHistogram(getElement("histogram"));
}

function formatTask({ description, done, total, remaining }) {
  const seconds = Math.ceil(remaining);
  const timeLeft = remaining === null ? "" : `, ${seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`} left`;
  return total ? `${description}: ${formatCount(done)} of ${formatCount(total)}${timeLeft}` : description;
}

function renderJob() {
  const { job } = state;
  for (const id of ["find", "retrain"]) getElement(id).disabled = job?.isRunning || !state.scene.featureCounts.examples;
  getElement("job").hidden = !(job?.isRunning || job?.error || (job?.warnings.length && state.step <= 3));
  if (!job) return;
  getElement("cancel-job").hidden = !job.isRunning;
  setText("job-message", job.isRunning ? job.message : "");
  setText("job-error", job.error ?? "");
  getElement("job-warnings").replaceChildren(...job.warnings.map((warning) => createElement("li", {}, warning)));
  const bars = job.tasks.flatMap((task) => [formatTask(task), createElement("progress", task.total ? { max: task.total, value: task.done } : {})]);
  getElement("job-tasks").replaceChildren(...(!job.isRunning ? [] : bars.length ? bars : [createElement("progress")]));
}

function renderCorrections() {
  const { round, featureCounts: counts } = state.scene;
  const hasProposal = state.proposal?.image === state.scene.image;
  setText(
    "proposal-hint",
    hasProposal
      ? "In the bright square, right-click false detections and click missed objects. Then confirm it."
      : "Correct anything you see, or go to the areas where the model is least sure, which teach it most.",
  );
  getElement("confirm-area").hidden = !hasProposal;
  getElement("propose").classList.toggle("primary", !hasProposal);
  renderChildren(getElement("propose"), hasProposal, () => [hasProposal ? "Skip " : "Propose an area ", createElement("kbd", {}, "N")]);
  const totals = [[counts.examples, "example"], [counts.rejects, "reject"], [counts.complete, "checked area"]];
  setText("edit-counts", totals.map(([count, noun]) => formatPlural(count ?? 0, noun)).join(", "));
  getElement("changes").hidden = !(round?.addedCount || round?.droppedCount);
  setText("added-count", `${formatCount(round?.addedCount ?? 0)} new`);
  setText("dropped-count", `${formatCount(round?.droppedCount ?? 0)} dropped`);
}

function createEstimate(name, label) {
  const points = Object.entries(state.scene.estimates)
    .map(([plotCount, counts]) => ({ plotCount: Number(plotCount), ...counts[name] }))
    .filter(({ estimate, low, high }) => [estimate, low, high].every(Number.isFinite));
  if (!points.length) return [];
  const { estimate, low, high, plotCount } = points.at(-1);
  const canvas = createElement("canvas", { width: 528, height: 88, hidden: label !== state.label });
  drawInterval(canvas, points, getClassColour(label));
  const interval = `95% interval ${formatCount(low)} to ${formatCount(high)}, from ${formatPlural(plotCount, "plot")}`;
  const total = createElement("p", {}, createElement("strong", {}, formatCount(estimate)), name);
  return createElement("div", { className: "estimate" }, total, createElement("p", { className: "muted" }, interval), canvas);
}

function renderSample() {
  const { plots, estimates, classes } = state.scene;
  const nextIndex = plots.findIndex((plot) => !plot.isChecked);
  getElement("sample-form").hidden = plots.length > 0;
  getElement("sample").hidden = !plots.length;
  getElement("confirm-plot").hidden = !getCurrentPlot();
  getElement("extend-sample").hidden = nextIndex >= 0 || !state.scene.canExtendSample;
  renderChildren(getElement("plots"), [plots, state.plotIndex], () =>
    plots.map(({ isChecked }, index) => {
      const className = `${isChecked ? "checked" : ""} ${index === state.plotIndex ? "current" : ""}`;
      return createElement("button", { className, title: `Plot ${index + 1}`, value: index, disabled: !isChecked && index !== nextIndex });
    }),
  );
  const markedText = getCurrentPlot() ? `, ${formatCount(listCentredIn(getCurrentPlot().box).length)} marked` : "";
  setText(
    "plot-hint",
    plots[state.plotIndex]
      ? `Plot ${state.plotIndex + 1} of ${plots.length}${markedText}. Each object whose centre is inside needs one dot: click missed ones, right-click false ones. A grey dot is outside.`
      : `Every plot is checked${state.scene.canExtendSample ? ". More would narrow the interval" : ", and no more can be drawn"}.`,
  );
  renderChildren(getElement("estimates"), [estimates, plots.length, state.label], () => classes.flatMap(({ name }, label) => createEstimate(name, label)));
}

function renderExport() {
  const { exported } = state;
  renderChildren(getElement("export-links"), exported, () =>
    exported.map(({ name }) => createElement("a", { href: `api/export/${name}`, target: "_blank" }, name)),
  );
  setText("export-directory", exported.length ? `Written to ${exported[0].directory}` : "");
  const model = state.scene.round?.model;
  getElement("predict-hint").hidden = !model;
  setText("predict-command", `fsodkit predict SCENE --model ${model}`);
}

function renderControls() {
  for (const section of document.querySelectorAll(".step")) section.classList.toggle("active", Number(section.dataset.step) === state.step);
  for (const button of document.querySelectorAll("[data-needs-round]")) button.disabled = !state.scene.round;
  for (const button of document.querySelectorAll("[data-tool]")) {
    button.ariaPressed = button.dataset.tool === state.tool;
    button.disabled = button.dataset.tool === "area" && state.step === 4;
  }
  getElement("undo").disabled = !history.undo.length;
  getElement("redo").disabled = !history.redo.length;
  getElement("map").style.cursor = state.tool === "pan" || state.isSpaceDown ? "grab" : "crosshair";
  setText("tool-hint", TOOL_HINTS[state.tool]);
}

for (const render of [renderHeader, renderClasses, renderJob, renderCorrections, renderSample, renderExport, renderControls]) subscribe(render);
