// Boxes are [xmin, ymin, xmax, ymax] in scene pixels. A point is a box with no extent.

export const isPoint = (box) => box[0] === box[2] && box[1] === box[3];
export const getCentre = (box) => [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2];
export const containsPoint = (box, [x, y]) => x >= box[0] && x <= box[2] && y >= box[1] && y <= box[3];
export const padBox = (box, margin) => [box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin];
export const intersects = (a, b) => a[0] <= b[2] && a[2] >= b[0] && a[1] <= b[3] && a[3] >= b[1];
export const spanPoints = ([x0, y0], [x1, y1]) => [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
export const listCorners = ([x0, y0, x1, y1]) => [[x0, y0], [x1, y0], [x1, y1], [x0, y1]];

export function computeIou(a, b) {
  const computeArea = (box) => Math.max(0, box[2] - box[0]) * Math.max(0, box[3] - box[1]);
  const shared = computeArea([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
  return shared / (computeArea(a) + computeArea(b) - shared || 1);
}
