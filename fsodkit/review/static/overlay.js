// Draws the detections and the features over the imagery, on one canvas.

import { containsPoint, getCentre, intersects, isPoint, listCorners, padBox } from "./boxes.js";
import { getClassColour, getElement } from "./dom.js";
import { ROW_LENGTH, createPlotTest, findDetections, getFocusBox, listFeatures, state, subscribe } from "./store.js";
import { getView, map } from "./viewer.js";

export const POINT_RADIUS_PX = 6;
const CENTRE_RADIUS_PX = 4.5;
const FADED_ALPHA = 0.35;
const MAX_OUTLINES = 4000;
const MIN_OUTLINE_SIZE_PX = 4;
const REJECT_COLOUR = "#ff5566";
const CHECKED_COLOUR = "#6fdc9b";
const OUTSIDE_COLOUR = "#8b96a3";
const SHADOW_COLOUR = "#000000a0";
/** The overlay is redrawn when one of these entries of the state is replaced. */
const DRAWN_STATE_KEYS = [
  "scene", "minScore", "step", "proposal", "plotIndex", "selected", "hovered", "draft", "showsChanges", "hidesOverlay",
];

const canvas = getElement("overlay");
const context = canvas.getContext("2d");
const dotCanvas = new OffscreenCanvas(1, 1);
let view;
let drawnValues = [];
let isScheduled = false;

export function scheduleDraw() {
  if (isScheduled) return;
  isScheduled = true;
  requestAnimationFrame(() => {
    isScheduled = false;
    draw();
  });
}

const convertPoint = ([x, y]) => [(x - view.box[0]) * view.scale, (y - view.box[1]) * view.scale];
const convertRectangle = (box) => [...convertPoint(box), (box[2] - box[0]) * view.scale, (box[3] - box[1]) * view.scale];

function draw() {
  view = getView();
  drawnValues = DRAWN_STATE_KEYS.map((key) => state[key]);
  const { x: width, y: height } = map.getSize();
  if (canvas.width !== Math.round(width * devicePixelRatio) || canvas.height !== Math.round(height * devicePixelRatio)) {
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
  }
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  if (state.hidesOverlay || !width || !height) return;
  const features = Object.groupBy(listFeatures(view.box), (feature) => feature.role);
  drawCompleteAreas(features.complete ?? []);
  drawAreas(width, height);
  drawDetections(width, height);
  if (state.showsChanges && state.step === 3) drawChanges();
  const objects = [...(features.examples ?? []), ...(features.truth ?? [])];
  drawObjects(objects);
  drawRejects(features.rejects ?? []);
  drawHighlights();
}

/** Stroke each box, or a circle for a point. A dark outline keeps it visible on any imagery. */
function strokeBoxes(boxes, colour, lineWidth, { fill = null, dashes = [] } = {}) {
  if (fill) {
    // One path, so that overlapping boxes do not add up and hide the imagery.
    context.beginPath();
    for (const box of boxes) context.rect(...convertRectangle(box));
    context.fillStyle = fill;
    context.fill();
  }
  context.setLineDash(dashes);
  for (const [style, width] of [[SHADOW_COLOUR, lineWidth + 1.5], [colour, lineWidth]]) {
    context.strokeStyle = style;
    context.lineWidth = width;
    for (const box of boxes) {
      context.beginPath();
      if (isPoint(box)) context.arc(...convertPoint(box), POINT_RADIUS_PX, 0, 2 * Math.PI);
      else context.rect(...convertRectangle(box));
      context.stroke();
    }
  }
  context.setLineDash([]);
}

/** Stroke `boxes`, with a dot on each centre near the plot or the proposed area. Those centred outside it fade. */
function strokeFocusedBoxes(boxes, colour, lineWidth, options) {
  const focus = getFocusBox();
  if (!focus) return strokeBoxes(boxes, colour, lineWidth, options);
  const { true: inside = [], false: outside = [] } = Object.groupBy(boxes, (box) => containsPoint(focus, getCentre(box)));
  context.globalAlpha = FADED_ALPHA;
  strokeBoxes(outside, colour, lineWidth, options);
  context.globalAlpha = state.step === 4 ? 0.6 : 1;
  strokeBoxes(inside, colour, lineWidth, options);
  context.globalAlpha = 1;
  drawCentres(inside, colour);
  // Without its dot, an object on the border would look missed, and be counted in two plots.
  drawCentres(outside.filter((box) => intersects(box, focus)), OUTSIDE_COLOUR);
}

function drawCentres(boxes, colour) {
  context.fillStyle = colour;
  context.strokeStyle = "#000000";
  context.lineWidth = 1.5;
  for (const box of boxes) {
    context.beginPath();
    const size = Math.min(box[2] - box[0], box[3] - box[1]) * view.scale;
    context.arc(...convertPoint(getCentre(box)), isPoint(box) ? CENTRE_RADIUS_PX : Math.min(CENTRE_RADIUS_PX, size / 6), 0, 2 * Math.PI);
    context.fill();
    context.stroke();
  }
}

const isTiny = (box) => Math.max(box[2] - box[0], box[3] - box[1]) * view.scale < MIN_OUTLINE_SIZE_PX;

function fillDots(boxes, colour, size) {
  context.fillStyle = colour;
  for (const box of boxes) {
    const [x, y] = convertPoint(getCentre(box));
    context.fillRect(x - size / 2, y - size / 2, size, size);
  }
}

function drawDetections(width, height) {
  const rows = state.detections;
  const isInPlot = createPlotTest(view.box);
  const getBox = (index) => [0, 1, 2, 3].map((column) => rows[index * ROW_LENGTH + column]);
  let indices = findDetections(view.box);
  if (isInPlot && indices.length <= MAX_OUTLINES) indices = indices.filter((index) => !isInPlot(getCentre(getBox(index))));
  if (!indices.length) return;
  const colours = state.scene.round.classIndices.map(getClassColour);
  if (indices.length <= MAX_OUTLINES) {
    for (const [label, group] of Map.groupBy(indices, (index) => rows[index * ROW_LENGTH + 5])) {
      strokeFocusedBoxes(group.map(getBox), colours[label], 1.5);
    }
    return;
  }
  // Too many to outline within a frame: write a pixel of a half-resolution image for each.
  const image = new ImageData(Math.ceil(width / 2), Math.ceil(height / 2));
  const pixels = new Uint32Array(image.data.buffer);
  const channels = colours.flatMap((colour) => `${colour}a0`.match(/\w\w/g).map((hex) => parseInt(hex, 16)));
  const packedColours = new Uint32Array(Uint8Array.from(channels).buffer);
  for (const index of indices) {
    const at = index * ROW_LENGTH;
    const x = Math.floor((((rows[at] + rows[at + 2]) / 2 - view.box[0]) * view.scale) / 2);
    const y = Math.floor((((rows[at + 1] + rows[at + 3]) / 2 - view.box[1]) * view.scale) / 2);
    if (x >= 0 && x < image.width) pixels[y * image.width + x] = packedColours[rows[at + 5]];
  }
  dotCanvas.width = image.width;
  dotCanvas.height = image.height;
  dotCanvas.getContext("2d").putImageData(image, 0, 0);
  context.imageSmoothingEnabled = false;
  context.drawImage(dotCanvas, 0, 0, 2 * image.width, 2 * image.height);
}

function drawChanges() {
  const [added, dropped] = [state.changes.added, state.changes.dropped].map((boxes) =>
    boxes.filter((box) => intersects(box, view.box)),
  );
  if (added.length + dropped.length > MAX_OUTLINES) {
    fillDots(added, CHECKED_COLOUR, 2);
    fillDots(dropped, REJECT_COLOUR, 2);
    return;
  }
  strokeBoxes(added.map((box) => padBox(box, 3 / view.scale)), CHECKED_COLOUR, 1.25, { dashes: [4, 3] });
  strokeBoxes(dropped, REJECT_COLOUR, 1.25, { dashes: [4, 3] });
}

function drawObjects(objects) {
  for (const [label, group] of Map.groupBy(objects, (feature) => feature.label)) {
    const colour = getClassColour(label);
    const boxes = group.map((feature) => feature.box);
    const { true: dots = [], false: outlines = [] } = Object.groupBy(boxes, (box) => isTiny(box) && !isPoint(box));
    if (state.step === 4) strokeFocusedBoxes(outlines, colour, 1.25);
    else strokeFocusedBoxes(outlines, colour, 2.5, { fill: `${colour}30` });
    fillDots(dots, colour, 3);
  }
}

function drawRejects(rejects) {
  const boxes = rejects.map((feature) => feature.box);
  context.globalAlpha = 0.75;
  strokeBoxes(boxes.filter((box) => isPoint(box) || !isTiny(box)), REJECT_COLOUR, 1);
  context.globalAlpha = 1;
  context.strokeStyle = REJECT_COLOUR;
  context.lineWidth = 2;
  for (const [x, y] of boxes.map(getCentre).map(convertPoint)) {
    context.stroke(new Path2D(`M${x - 4} ${y - 4}l8 8m0 -8l-8 8`));
  }
}

function drawCompleteAreas(areas) {
  context.strokeStyle = CHECKED_COLOUR;
  context.fillStyle = `${CHECKED_COLOUR}20`;
  context.lineWidth = 1.5;
  for (const area of areas) {
    const path = new Path2D(area.rings.map((ring) => `M${ring.map(convertPoint).join("L")}Z`).join(""));
    context.fill(path, "evenodd");
    context.stroke(path);
  }
}

function drawAreas(width, height) {
  for (const plot of state.scene.plots.filter(({ image }) => image === state.scene.image)) {
    strokeBoxes([plot.box], plot.isChecked ? CHECKED_COLOUR : "#ffffff", 1, { dashes: [6, 4] });
  }
  const focus = getFocusBox();
  if (!focus) return;
  context.beginPath();
  context.rect(0, 0, width, height);
  context.rect(...convertRectangle(focus));
  context.fillStyle = "#0e121768";
  context.fill("evenodd");
  strokeBoxes([focus], "#ffffff", 1.5);
}

function drawHighlights() {
  const { hovered, selected, draft } = state;
  if (hovered && !draft) {
    strokeBoxes([hovered.box], "#ffffff", 1.5, { dashes: hovered.isSuggestion ? [4, 3] : [] });
    drawCaption(hovered);
  }
  if (draft) strokeBoxes([draft], "#ffffff", 1.5, { dashes: [4, 3] });
  if (selected && !draft) {
    strokeBoxes([selected.box], "#ffffff", 2);
    const corners = isPoint(selected.box) || selected.role === "complete" ? [] : listCorners(selected.box);
    fillDots(corners.map((corner) => [...corner, ...corner]), "#ffffff", 7);
    drawCaption(selected);
  }
}

function drawCaption(item) {
  const name = { rejects: "rejected", complete: "checked area" }[item.role] ?? state.scene.classes[item.label]?.name ?? "no class";
  const text = item.role === "detection" ? `${name} ${item.score.toFixed(2)}` : name;
  const [x, y] = convertPoint(item.box);
  context.font = "12px system-ui, sans-serif";
  context.fillStyle = "#0e1217e0";
  context.fillRect(x - 1, y - 26, context.measureText(text).width + 10, 18);
  context.fillStyle = "#ffffff";
  context.fillText(text, x + 4, y - 13);
}

subscribe(() => {
  const values = DRAWN_STATE_KEYS.map((key) => state[key]);
  if (values.some((value, index) => value !== drawnValues[index])) scheduleDraw();
});
map.on("move resize", scheduleDraw);
