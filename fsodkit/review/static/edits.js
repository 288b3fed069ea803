// The reviewer's actions, as additions and removals of features. An item is a feature or a detection.

import { computeIou, containsPoint, getCentre } from "./boxes.js";
import { applyScene, enqueue, listEditable, loadScene, request, state, update } from "./store.js";
import { getView, showBox } from "./viewer.js";

const DEFAULT_CLASS = "object";
const MATCH_IOU = 0.5;

/** Each entry has the `image`, `changeId` and `box` of an edit of this tab. */
export const history = { undo: [], redo: [] };
/** Dispatches `saved`, with the box of the edit as `detail`. */
export const editEvents = new EventTarget();

const getObjectRole = () => (state.step === 4 ? "truth" : "examples");
const getClassName = (label) => state.scene.classes[label]?.name ?? DEFAULT_CLASS;
const createObject = (box, label) => ({ role: getObjectRole(), box, label: getClassName(label) });
const listKeys = (items) => items.filter(({ role }) => role !== "detection").map(({ role, id }) => [role, id]);

/** Save an edit of the scene in view. Call it from a queued task. Return the added features, which are listed last. */
async function saveEdit({ add = [], remove = [] }, box) {
  if (!add.length && !remove.length) return [];
  const { image } = state.scene;
  const scene = await request("POST", `scenes/${image}/edits`, { add, remove });
  history.undo.push({ image, changeId: scene.changeId, box });
  history.redo.length = 0;
  state.hovered = null;
  await applyScene(scene);
  editEvents.dispatchEvent(new CustomEvent("saved", { detail: box }));
  return scene.features.slice(scene.features.length - add.length);
}

export function addObject(box) {
  const feature = createObject(box, state.label);
  return enqueue(() => saveEdit({ add: [feature] }, box));
}

export function acceptItem(item, label = item.label < 0 ? state.label : item.label) {
  const isUnchanged = ["examples", "truth"].includes(item.role) && label === item.label;
  if (isUnchanged || item.role === "complete") return;
  const edit = { add: [createObject(item.box, label)], remove: listKeys([item]) };
  enqueue(() => saveEdit(edit, item.box));
}

/** In a plot, a rejected object is only deleted, since plots are not trained on. */
export function rejectItems(items, box = items[0].box) {
  const objects = items.filter(({ role }) => role !== "rejects" && role !== "complete");
  const add = objects.filter(({ role }) => role !== "truth").map((item) => ({ role: "rejects", box: item.box }));
  enqueue(() => saveEdit({ add, remove: listKeys(objects) }, box));
}

export function rejectBackground(point) {
  const box = [...point, ...point];
  if (state.step !== 4) enqueue(() => saveEdit({ add: [{ role: "rejects", box }] }, box));
}

export function removeItem(item) {
  if (item.role === "detection") rejectItems([item]);
  else enqueue(() => saveEdit({ remove: listKeys([item]) }, item.box));
}

export function adjustItem(item, box) {
  const add = [item.role === "rejects" ? { role: "rejects", box } : createObject(box, item.label)];
  // Otherwise the new box would not settle the detection, and the object would have two.
  if (item.role === "detection" && computeIou(item.box, box) <= MATCH_IOU) add.push({ role: "rejects", box: item.box });
  return enqueue(async () => {
    const added = await saveEdit({ add, remove: listKeys([item]) }, box);
    update({ selected: added.find(({ role }) => role === add[0].role) ?? null });
  });
}

export const listCentredIn = (box) => listEditable(box).filter((item) => containsPoint(box, getCentre(item.box)));

/** Accept the detections shown in `box`, and record that it holds no other object. Call it from a queued task. */
export function completeArea(box) {
  const detections = listCentredIn(box).filter(({ role }) => role === "detection");
  return saveEdit({ add: [{ role: "complete", box }, ...detections.map((item) => createObject(item.box, item.label))] }, box);
}

function revertLast(source, destination) {
  enqueue(async () => {
    const entry = source.pop();
    if (!entry) return;
    if (entry.image !== state.scene.image) await loadScene(entry.image);
    const scene = await request("POST", `scenes/${entry.image}/edits/${entry.changeId}/revert`);
    destination.push({ ...entry, changeId: scene.changeId });
    Object.assign(state, { selected: null, hovered: null });
    await applyScene(scene);
    editEvents.dispatchEvent(new CustomEvent("saved", { detail: entry.box }));
    if (!containsPoint(getView().box, getCentre(entry.box))) showBox(entry.box, 200);
  });
}

export const undoEdit = () => revertLast(history.undo, history.redo);
export const redoEdit = () => revertLast(history.redo, history.undo);
