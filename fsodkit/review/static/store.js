// The page's copy of the server's state. Requests that change it run one at a time, in order.

import { containsPoint, getCentre, intersects } from "./boxes.js";
import { showToast } from "./dom.js";

/** The columns of a detection: its box, its score and its label. */
export const ROW_LENGTH = 6;
const POLL_INTERVAL_MS = 500;

export const state = {
  project: null,
  /** The last response of `scenes/{image}`. */
  scene: null,
  detections: new Float64Array(),
  isReviewed: new Uint8Array(),
  changes: { added: [], dropped: [] },
  overviewProgress: 1,
  job: null,
  /** The `name` and `directory` of each file of the last export. */
  exported: [],
  isConnected: true,
  pendingCount: 0,
  /** The slider's value, which is ahead of `scene.minScore` during a drag. */
  minScore: 0.5,
  step: 1,
  tool: "add",
  label: 0,
  proposal: null,
  plotIndex: 0,
  selected: null,
  hovered: null,
  /** The box that is being drawn or adjusted. */
  draft: null,
  showsChanges: true,
  hidesOverlay: false,
  isSpaceDown: false,
};

const listeners = [];
let queue = Promise.resolve();

export const subscribe = (listener) => listeners.push(listener);

export function update(values = {}) {
  Object.assign(state, values);
  if (!state.scene) return;
  for (const listener of listeners) listener();
}

/** Return the response's JSON or bytes. A failure throws an Error with the server's message. */
export async function request(method, path, body) {
  const options = { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server is not responding, so that was not saved. Run `fsodkit review` again.");
  });
  const isJson = response.headers.get("Content-Type") === "application/json";
  if (!response.ok) throw new Error(isJson ? (await response.json()).detail : await response.text());
  return isJson ? response.json() : response.arrayBuffer();
}

/** Run `task` after the earlier ones. If it fails, show the cause and reload the scene. */
export function enqueue(task) {
  update({ pendingCount: state.pendingCount + 1 });
  queue = queue
    .then(task)
    .catch(async (error) => {
      showToast(error.message);
      await loadScene().catch(() => {});
    })
    .finally(() => update({ pendingCount: state.pendingCount - 1 }));
  return queue;
}

/** Queue a request, and then reload the scene. */
export function send(method, path, body) {
  return enqueue(async () => {
    await request(method, path, body);
    await loadScene();
  });
}

export async function loadScene(image = state.scene.image) {
  await applyScene(await request("GET", `scenes/${image}`));
}

export async function applyScene(scene) {
  const previous = state.scene;
  const values = { scene, label: Math.max(0, Math.min(state.label, scene.classes.length - 1)) };
  if (scene.image !== previous?.image || scene.round?.id !== previous.round?.id) {
    const path = `scenes/${scene.image}`;
    const [bytes, changes, overview] = await Promise.all([
      scene.round && request("GET", `${path}/detections?artifact=${encodeURIComponent(scene.round.id)}`),
      request("GET", `${path}/changes`),
      request("GET", `${path}/overview`),
    ]);
    Object.assign(values, { detections: new Float64Array(bytes ?? 0), changes, selected: null, hovered: null });
    values.overviewProgress = overview.progress;
  }
  values.isReviewed = new Uint8Array((values.detections ?? state.detections).length / ROW_LENGTH);
  for (const index of scene.reviewed) values.isReviewed[index] = 1;
  if (scene.minScore !== previous?.minScore && document.activeElement.id !== "threshold") values.minScore = scene.minScore;
  if (scene.round?.id !== previous?.round?.id) {
    values.minScore = scene.minScore;
    if (state.step === 2) values.step = 3;
  }
  update(values);
}

function applyStatus({ job, exported }) {
  const isUnchanged = JSON.stringify([job, exported]) === JSON.stringify([state.job, state.exported]);
  if (!state.isConnected || !isUnchanged) update({ job, exported, isConnected: true });
}

export const loadStatus = async () => applyStatus(await request("GET", "status"));

/** Follow the job, and the edits of other tabs and programs. */
export async function pollStatus() {
  try {
    const status = await request("GET", "status");
    applyStatus(status);
    if (status.revision !== state.scene.revision) await enqueue(() => loadScene());
  } catch {
    update({ isConnected: false });
  }
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}

/** The plot that is being checked, if it is on this scene. */
export function getCurrentPlot() {
  const plot = state.step === 4 && state.scene.plots[state.plotIndex];
  return plot && plot.image === state.scene.image ? plot : null;
}

/** The plot or the proposed area, around which the scene is dimmed. */
export function getFocusBox() {
  const isProposalVisible = state.step === 3 && state.proposal?.image === state.scene.image;
  return getCurrentPlot()?.box ?? (isProposalVisible ? state.proposal.box : null);
}

/** Return a test of whether a point lies in a plot of this scene whose `truth` is shown instead of the rest. */
export function createPlotTest(bounds) {
  const plots = state.scene.plots.filter(
    (plot) => plot.image === state.scene.image && (plot.isChecked || state.step === 4) && intersects(plot.box, bounds),
  );
  return plots.length ? (point) => plots.some((plot) => containsPoint(plot.box, point)) : null;
}

/** Return the indices of the detections without a verdict that intersect `bounds`, in a range of scores. */
export function findDetections(bounds, minScore = state.minScore, maxScore = Infinity) {
  const { detections: rows, isReviewed } = state;
  const indices = [];
  for (let index = 0, at = 0; at < rows.length; index++, at += ROW_LENGTH) {
    if (rows[at + 4] < minScore || rows[at + 4] >= maxScore || isReviewed[index]) continue;
    if (rows[at] <= bounds[2] && rows[at + 2] >= bounds[0] && rows[at + 1] <= bounds[3] && rows[at + 3] >= bounds[1]) {
      indices.push(index);
    }
  }
  return indices;
}

export function getDetection(index) {
  const [x0, y0, x1, y1, score, label] = state.detections.subarray(index * ROW_LENGTH, (index + 1) * ROW_LENGTH);
  return { role: "detection", id: index, box: [x0, y0, x1, y1], score, label: state.scene.round.classIndices[label] };
}

/** Return the visible features that intersect `bounds`. */
export function listFeatures(bounds) {
  const isInPlot = createPlotTest(bounds) ?? (() => false);
  return state.scene.features.filter(({ role, box }) => {
    if (!intersects(box, bounds)) return false;
    if (role === "truth") return state.step === 4 || isInPlot(getCentre(box));
    return role === "complete" || !isInPlot(getCentre(box));
  });
}

/** Return the features and detections in `bounds` that the current step edits. */
export function listEditable(bounds) {
  const features = listFeatures(bounds).filter(({ role }) => (role === "truth") === (state.step === 4));
  if (state.step === 4) return features;
  const isInPlot = createPlotTest(bounds) ?? (() => false);
  return [...features, ...findDetections(bounds).map(getDetection).filter(({ box }) => !isInPlot(getCentre(box)))];
}
