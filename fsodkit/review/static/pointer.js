// Mouse, pen and touch input on the map.

import { computeIou, containsPoint, getCentre, isPoint, listCorners, padBox, spanPoints } from "./boxes.js";
import { getElement } from "./dom.js";
import * as edits from "./edits.js";
import { POINT_RADIUS_PX, scheduleDraw } from "./overlay.js";
import { enqueue, findDetections, getDetection, listEditable, state, update } from "./store.js";
import { getSceneBox, getView, map, panBy } from "./viewer.js";

const DRAG_THRESHOLD_PX = 4;
const HANDLE_RADIUS_PX = 7;
const MIN_BOX_SIZE_PX = 2;
/** A click may adopt a detection that scores at least this fraction of the threshold. */
const SUGGESTION_SCORE_FRACTION = 0.4;
/** In a crowd, a click hits a box within these fractions of its size from its centre. A nearer point would replace a detection. */
const MAX_DETECTION_OFFSET = 0.3;
const MAX_PLOT_OFFSET = 0.15;

const container = getElement("map");
let gesture = null;

function getScenePoint(event) {
  const { box, scale } = getView();
  const { x, y } = map.mouseEventToContainerPoint(event);
  return [box[0] + x / scale, box[1] + y / scale];
}

function clipToScene([x, y]) {
  const [, , width, height] = getSceneBox();
  return [Math.min(Math.max(x, 0), width), Math.min(Math.max(y, 0), height)];
}

/** Return the item at `point` whose centre is nearest. With the area tool, only areas are considered. */
function findItem(point) {
  const reach = padBox([...point, ...point], (POINT_RADIUS_PX + 1) / getView().scale);
  const computeDistance = ({ box }) => Math.hypot(getCentre(box)[0] - point[0], getCentre(box)[1] - point[1]);
  const items = listEditable(reach).filter(
    ({ role, box }) => (role === "complete") === (state.tool === "area") && (isPoint(box) || containsPoint(box, point)),
  );
  return items.sort((a, b) => computeDistance(a) - computeDistance(b))[0] ?? null;
}

/** Return the best detection of the active class, just below the threshold, that is centred near `point`. */
function findSuggestion(point) {
  const isMarked = ({ box }) => listEditable(box).some((item) => item.role === "truth" && computeIou(item.box, box) > 0.5);
  const isCentred = ({ box }) => containsPoint(padBox(box, -Math.min(box[2] - box[0], box[3] - box[1]) / 4), point);
  const [best] = findDetections([...point, ...point], SUGGESTION_SCORE_FRACTION * state.minScore, state.minScore)
    .map(getDetection)
    .filter((item) => item.label === state.label && isCentred(item) && !isMarked(item))
    .sort((a, b) => b.score - a.score);
  return best ? { ...best, isSuggestion: true } : null;
}

/** Whether `point` is far from the centre of a box that overlaps another, where a missed object may lie. */
function isBetweenObjects(item, point) {
  const maxOffset = item.role === "truth" ? MAX_PLOT_OFFSET : MAX_DETECTION_OFFSET;
  const minReach = (POINT_RADIUS_PX + 1) / getView().scale;
  const isOffCentre = getCentre(item.box).some(
    (value, axis) => Math.abs(point[axis] - value) > Math.max(minReach, maxOffset * (item.box[axis + 2] - item.box[axis])),
  );
  return isOffCentre && listEditable(item.box).filter(({ role }) => role !== "complete").length > 1;
}

/** Return the item that a left click at `point` acts on, or null if the click is on background. */
function findTarget(point) {
  const item = findItem(point);
  if (state.tool !== "add") return item;
  return item && !isBetweenObjects(item, point) ? item : findSuggestion(point);
}

/** Return a function from the pointer's position to the selected item's new box, if `start` is on that item. */
function createAdjuster(start) {
  const item = state.selected;
  if (!item || item.role === "complete" || !["pan", "add"].includes(state.tool)) return null;
  const reach = padBox([...start, ...start], HANDLE_RADIUS_PX / getView().scale);
  const corners = listCorners(item.box);
  const cornerIndex = corners.findIndex((corner) => containsPoint(reach, corner));
  if (cornerIndex >= 0 && !isPoint(item.box)) return (point) => spanPoints(corners[(cornerIndex + 2) % 4], point);
  if (cornerIndex < 0 && !containsPoint(item.box, start)) return null;
  return (point) => item.box.map((value, index) => value + point[index % 2] - start[index % 2]);
}

function handleClick(event, point) {
  const item = event.shiftKey ? null : event.button === 2 ? findItem(point) : findTarget(point);
  const isOnScene = containsPoint(padBox(getSceneBox(), -0.01), point);
  const isSecondClick = item?.role === "detection" && state.selected?.role === item.role && state.selected.id === item.id;
  state.selected = null;
  if (event.button === 2 || state.tool === "reject") {
    if (item?.role === "rejects") edits.removeItem(item);
    else if (item) edits.rejectItems([item]);
    else if (isOnScene && event.button === 0) edits.rejectBackground(point);
  } else if (state.tool === "add" && item?.isSuggestion) {
    edits.addObject(item.box);
  } else if (state.tool === "add" && !item) {
    if (isOnScene) edits.addObject([...point, ...point]);
  } else if (isSecondClick) {
    edits.acceptItem(item);
  } else {
    state.selected = item;
  }
  update();
}

function finishDrag(box, isAdjustment) {
  const isTooSmall = Math.min(box[2] - box[0], box[3] - box[1]) < MIN_BOX_SIZE_PX;
  if (isTooSmall && !(isAdjustment && isPoint(state.selected.box))) return;
  if (isAdjustment) return edits.adjustItem(state.selected, box);
  state.selected = null;
  if (state.tool === "add") return edits.addObject(box);
  if (state.tool === "area") return enqueue(() => edits.completeArea(box));
  // A sweep leaves the reviewer's own examples alone.
  edits.rejectItems(edits.listCentredIn(box).filter(({ role }) => role !== "examples"), box);
}

container.addEventListener("pointerdown", (event) => {
  document.activeElement.blur();
  if (!event.isPrimary) {
    gesture = null; // Leaflet handles a pinch.
    return update({ draft: null });
  }
  const start = getScenePoint(event);
  const forcesPan = event.button !== 0 || state.isSpaceDown;
  const adjust = forcesPan ? null : createAdjuster(start);
  const isPan = forcesPan || (state.tool === "pan" && !adjust);
  gesture = { start, adjust, isPan, isDrag: false, x: event.clientX, y: event.clientY };
  container.setPointerCapture(event.pointerId);
});

container.addEventListener("pointermove", (event) => {
  const point = getScenePoint(event);
  if (!gesture) {
    const hovered = findTarget(point);
    if (hovered?.id !== state.hovered?.id || hovered?.role !== state.hovered?.role) scheduleDraw();
    state.hovered = hovered;
    return;
  }
  gesture.isDrag ||= Math.hypot(event.clientX - gesture.x, event.clientY - gesture.y) > DRAG_THRESHOLD_PX;
  if (!gesture.isDrag) return;
  if (gesture.isPan) {
    panBy(gesture.x - event.clientX, gesture.y - event.clientY);
    Object.assign(gesture, { x: event.clientX, y: event.clientY });
    return;
  }
  gesture.box = gesture.adjust?.(clipToScene(point)) ?? spanPoints(clipToScene(gesture.start), clipToScene(point));
  state.draft = gesture.box;
  scheduleDraw();
});

container.addEventListener("pointerup", async (event) => {
  const finished = gesture;
  gesture = null;
  if (finished?.box) {
    await finishDrag(finished.box, Boolean(finished.adjust && state.selected));
    if (state.draft === finished.box) update({ draft: null });
  } else if (finished && !finished.isDrag && event.button !== 1 && !state.isSpaceDown) {
    handleClick(event, finished.start);
  }
});

container.addEventListener("pointerleave", () => update({ hovered: null }));
container.addEventListener("pointercancel", cancelGesture);
container.addEventListener("contextmenu", (event) => event.preventDefault());

/** Cancel the drag and the selection; if there is neither, leave the proposed area. */
export function cancelGesture() {
  const proposal = gesture || state.selected ? state.proposal : null;
  gesture = null;
  update({ draft: null, selected: null, proposal });
}
