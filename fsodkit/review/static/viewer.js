// The imagery: a Leaflet map whose coordinates are scene pixels. Zoom 0 is the scene's own resolution.

import { getElement, showToast } from "./dom.js";
import { leaflet } from "./leaflet/index.js";
import { request, state, subscribe } from "./store.js";

const MAX_ZOOM = 4;
const TOOLBAR_BOTTOM_PX = 52;
const FOOTER_HEIGHT_PX = 28;
const OVERVIEW_POLL_INTERVAL_MS = 1500;

export const map = leaflet.map("map", {
  crs: { ...leaflet.CRS.Simple, transformation: leaflet.transformation(1, 0, 1, 0) },
  maxZoom: MAX_ZOOM,
  zoomSnap: 0.125,
  wheelPxPerZoomLevel: 90,
  // The overlay is redrawn for each view, and pointer.js and keyboard.js handle the input.
  zoomAnimation: false,
  fadeAnimation: false,
  dragging: false,
  keyboard: false,
  boxZoom: false,
  doubleClickZoom: false,
  zoomControl: false,
  attributionControl: false,
});

let tileLayer = null;
let shownImage = null;

const convertToBounds = (box) => leaflet.latLngBounds([box[1], box[0]], [box[3], box[2]]);

export function getSceneBox() {
  const { width, height } = state.project.images[state.scene.image];
  return [0, 0, width, height];
}

/** Return the visible box in scene pixels, and the screen pixels per scene pixel. */
export function getView() {
  const { min, max } = map.getPixelBounds();
  const scale = 2 ** map.getZoom();
  return { box: [min.x / scale, min.y / scale, max.x / scale, max.y / scale], scale };
}

export function showBox(box, padding = 90) {
  const paddingTopLeft = [padding, Math.max(padding, TOOLBAR_BOTTOM_PX)];
  const paddingBottomRight = [padding, Math.max(padding, FOOTER_HEIGHT_PX)];
  map.fitBounds(convertToBounds(box), { paddingTopLeft, paddingBottomRight, maxZoom: MAX_ZOOM - 1, animate: false });
}

export const fitScene = () => showBox(getSceneBox(), 10);
export const panBy = (x, y) => map.panBy([x, y], { animate: false });

function createTileLayer(version) {
  return leaflet.tileLayer(`api/scenes/${shownImage}/tiles/{level}/{x}/{y}?${version}`, {
    level: (tile) => -tile.z,
    tileSize: state.project.tileSize,
    bounds: convertToBounds(getSceneBox()),
    minZoom: map.options.minZoom,
    maxZoom: MAX_ZOOM,
    maxNativeZoom: 0,
  });
}

function showScene() {
  if (state.scene.image === shownImage) return;
  shownImage = state.scene.image;
  const [, , width, height] = getSceneBox();
  tileLayer?.remove();
  map.options.minZoom = Math.min(0, Math.floor(Math.log2(256 / Math.max(width, height))));
  if (state.overviewProgress < 1) map.setView([height / 2, width / 2], 0, { animate: false });
  else fitScene();
  tileLayer = createTileLayer(state.overviewProgress).addTo(map);
  tileLayer.on("tileerror", () => showToast("A part of the scene cannot be read. See the terminal for the cause."));
  showOverviewProgress(state.overviewProgress);
}

/** While the server reduces a large scene that has no overviews, show its progress and its partial result. */
function showOverviewProgress(progress) {
  const image = shownImage;
  getElement("overview-status").textContent = progress < 1 ? `Building the overview: ${Math.floor(100 * progress)}%` : "";
  if (progress === 1) return;
  setTimeout(async () => {
    if (image !== shownImage) return;
    const overview = await request("GET", `scenes/${image}/overview`);
    if (image !== shownImage) return;
    if (map.getZoom() < -1) {
      const stale = tileLayer; // It stays until the new tiles have loaded.
      tileLayer = createTileLayer(overview.progress).once("load remove", () => stale.remove());
      tileLayer.addTo(map);
    }
    showOverviewProgress(overview.progress);
  }, OVERVIEW_POLL_INTERVAL_MS);
}

subscribe(showScene);
