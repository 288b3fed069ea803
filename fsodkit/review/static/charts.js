// The two small charts of the sidebar.

import { ROW_LENGTH, state } from "./store.js";

const BIN_COUNT = 50;

let drawn = {};

/** Draw the scores of this scene's detections on a square-root scale, highlighted above the threshold. */
export function drawHistogram(canvas) {
  const { detections, isReviewed, minScore } = state;
  if (drawn.isReviewed === isReviewed && drawn.minScore === minScore) return;
  drawn = { isReviewed, minScore };
  const counts = new Array(BIN_COUNT).fill(0);
  for (let index = 0; index < isReviewed.length; index++) {
    const score = detections[index * ROW_LENGTH + 4];
    if (!isReviewed[index]) counts[Math.min(BIN_COUNT - 1, Math.floor(score * BIN_COUNT))]++;
  }
  const context = canvas.getContext("2d");
  const binWidth = canvas.width / BIN_COUNT;
  context.clearRect(0, 0, canvas.width, canvas.height);
  counts.forEach((count, bin) => {
    const height = canvas.height * Math.sqrt(count / Math.max(1, ...counts));
    context.fillStyle = (bin + 0.5) / BIN_COUNT >= minScore ? "#6fb3f7" : "#46525f";
    context.fillRect(bin * binWidth, canvas.height - height, binWidth - 2, height);
  });
}

/** Draw an estimate and its interval against the number of checked plots. `points` are in that order. */
export function drawInterval(canvas, points, colour) {
  const context = canvas.getContext("2d");
  const last = points.at(-1);
  // The first intervals can be so wide that the later ones would vanish.
  const reach = Math.min(Math.max(...points.map(({ low, high }) => high - low)), 4 * (last.high - last.low)) * 0.7 || 1;
  const span = Math.max(1, state.scene.plots.length - points[0].plotCount);
  const trace = (key) =>
    points.map((point) => [
      6 + ((canvas.width - 12) * (point.plotCount - points[0].plotCount)) / span,
      (canvas.height / 2) * (1 - (point[key] - last.estimate) / reach),
    ]);
  context.fillStyle = `${colour}40`;
  context.fill(new Path2D(`M${[...trace("high"), ...trace("low").reverse()].join("L")}Z`));
  context.strokeStyle = colour;
  context.lineWidth = 3;
  context.stroke(new Path2D(`M${trace("estimate").join("L")}M${trace("low").at(-1)}L${trace("high").at(-1)}`));
}
