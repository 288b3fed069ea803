// Moving through the steps, the scenes, the proposed areas and the plots.

import { intersects } from "./boxes.js";
import { showToast } from "./dom.js";
import { completeArea } from "./edits.js";
import { enqueue, getCurrentPlot, loadScene, request, state, update } from "./store.js";
import { showBox } from "./viewer.js";

let skippedAreas = [];
let isEstimating = false;
let isEstimateStale = false;

export function goToScene(offset) {
  enqueue(() => {
    const image = state.scene.image + offset;
    return state.project.images[image] && loadScene(image);
  });
}

export function goToStep(step) {
  const tool = step === 4 && state.tool === "area" ? "add" : state.tool;
  update({ step, tool, selected: null, hovered: null });
  if (step !== 4) return;
  enqueue(showNextPlot);
  // The saved estimate predates any edit that was made in a GIS, or just before the page was closed.
  if (state.scene.plots.some((plot) => plot.isChecked)) updateEstimate();
}

export function selectTool(tool) {
  if (tool !== "area" || state.step !== 4) update({ tool, selected: null, hovered: null });
}

async function showArea({ image, box }) {
  if (image !== state.scene.image) await loadScene(image);
  showBox(box);
}

async function loadProposal() {
  const proposal = await request("POST", "proposal", { skipped: skippedAreas });
  update({ proposal, selected: null });
  if (proposal) return showArea(proposal);
  skippedAreas = [];
  showToast("No uncertain area is left. Retrain, or go on to step 4.");
}

/** Show the area that is most worth checking. One that is already shown is skipped. */
export function proposeArea() {
  if (state.step !== 3) return;
  enqueue(() => {
    if (state.proposal) skippedAreas.push(state.proposal);
    return loadProposal();
  });
}

/** Confirm the proposed area or the plot that is in view now; a repeated key press confirms nothing else. */
export function confirmFocus() {
  const { proposal, plotIndex } = state;
  if (state.step === 3 && proposal?.image === state.scene.image) {
    enqueue(async () => {
      if (state.proposal !== proposal) return;
      await completeArea(proposal.box);
      await loadProposal();
    });
  } else if (getCurrentPlot()) {
    enqueue(async () => {
      if (state.plotIndex !== plotIndex) return;
      await request("POST", `plots/${plotIndex + 1}`, { isChecked: true });
      await loadScene();
      await showNextPlot();
      updateEstimate();
    });
  }
}

export async function showPlot(plotIndex) {
  update({ plotIndex, selected: null, hovered: null });
  const plot = state.scene.plots[plotIndex];
  if (plot?.image >= 0) await showArea(plot);
}

/** Show the first unchecked plot. If there is none, `plotIndex` is -1. */
export const showNextPlot = () => showPlot(state.scene.plots.findIndex((plot) => !plot.isChecked));

export function drawSample(plotCount) {
  return enqueue(async () => {
    await request("POST", "sample", { plotCount });
    await loadScene();
    await showNextPlot();
  });
}

/** Run `count` in the background; once more if plots were checked meanwhile. */
async function updateEstimate() {
  isEstimateStale = true;
  if (isEstimating) return;
  isEstimating = true;
  while (isEstimateStale) {
    isEstimateStale = false;
    await request("POST", "estimate").catch((error) => showToast(error.message));
  }
  isEstimating = false;
  enqueue(() => loadScene());
}

/** Update the estimate if an edit at `box` may have changed a checked plot. */
export function refreshEstimateAt(box) {
  const { plots, image } = state.scene;
  if (plots.some((plot) => plot.isChecked && plot.image === image && intersects(plot.box, box))) updateEstimate();
}
