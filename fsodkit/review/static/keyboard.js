// Keyboard shortcuts. The list in index.html describes them.

import { getCentre } from "./boxes.js";
import { getElement } from "./dom.js";
import * as edits from "./edits.js";
import { cancelGesture } from "./pointer.js";
import { getFocusBox, state, update } from "./store.js";
import { fitScene, getView, map, panBy } from "./viewer.js";
import { confirmFocus, goToScene, proposeArea, selectTool } from "./workflow.js";

const PAN_STEP_PX = 160;

/** Select the next or previous object in the focused area, or else in the view, from left to right. */
function selectNeighbour(direction) {
  const compare = (a, b) => direction * (getCentre(a.box)[0] - getCentre(b.box)[0] || getCentre(a.box)[1] - getCentre(b.box)[1]);
  const items = edits.listCentredIn(getFocusBox() ?? getView().box).filter(({ role }) => ["detection", "truth"].includes(role));
  const following = items.filter((item) => !state.selected || compare(item, state.selected) > 0);
  update({ selected: following.sort(compare)[0] ?? null, hovered: null });
}

/** Apply `action` to the selected item, and select the next; or else to the item under the pointer. */
function applyVerdict(action, advances = true) {
  const item = state.selected ?? state.hovered;
  if (!item) return;
  action(item);
  if (state.selected && advances) selectNeighbour(1);
  else update({ selected: null, hovered: null });
}

function selectClass(label) {
  if (!state.scene.classes[label]) return;
  if (state.selected) edits.acceptItem(state.selected, label);
  update({ label, selected: null });
}

const REPEATING_ACTIONS = {
  arrowleft: () => panBy(-PAN_STEP_PX, 0),
  arrowright: () => panBy(PAN_STEP_PX, 0),
  arrowup: () => panBy(0, -PAN_STEP_PX),
  arrowdown: () => panBy(0, PAN_STEP_PX),
  "+": () => map.zoomIn(),
  "=": () => map.zoomIn(),
  "-": () => map.zoomOut(),
  j: () => selectNeighbour(1),
  k: () => selectNeighbour(-1),
};
const SINGLE_ACTIONS = {
  v: () => selectTool("pan"),
  a: () => selectTool("add"),
  r: () => selectTool("reject"),
  c: () => selectTool("area"),
  f: fitScene,
  y: () => applyVerdict(edits.acceptItem),
  x: () => applyVerdict((item) => edits.rejectItems([item])),
  delete: () => applyVerdict(edits.removeItem, false),
  backspace: () => applyVerdict(edits.removeItem, false),
  n: proposeArea,
  enter: confirmFocus,
  escape: cancelGesture,
  "[": () => goToScene(-1),
  "]": () => goToScene(1),
  h: () => update({ hidesOverlay: true }),
  " ": () => update({ isSpaceDown: true }),
  "?": () => getElement("help").togglePopover(),
  ...Object.fromEntries(Array.from({ length: 9 }, (_, label) => [label + 1, () => selectClass(label)])),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const isControlKey = ["enter", " "].includes(key) || (key.startsWith("arrow") && event.target.type === "range");
  const isTyping = event.target.matches("select, input:not([type=range], [type=checkbox])");
  const closesHelp = key === "escape" && getElement("help").matches(":popover-open");
  if (!state.scene || isTyping || closesHelp || (isControlKey && event.target.matches("button, a, input"))) return;
  if ((event.ctrlKey || event.metaKey) && key === "z") {
    (event.shiftKey ? edits.redoEdit : edits.undoEdit)();
  } else if (event.metaKey || event.ctrlKey !== event.altKey) {
    return; // a shortcut of the browser; Ctrl with Alt is AltGr
  } else if (key in REPEATING_ACTIONS) {
    REPEATING_ACTIONS[key]();
  } else if (key in SINGLE_ACTIONS) {
    if (!event.repeat) SINGLE_ACTIONS[key]();
  } else {
    return;
  }
  event.preventDefault();
});

addEventListener("keyup", (event) => {
  if (event.key.toLowerCase() === "h") update({ hidesOverlay: false });
  if (event.key === " ") update({ isSpaceDown: false });
});
addEventListener("blur", () => update({ hidesOverlay: false, isSpaceDown: false }));

// A clicked control would keep the focus, and take the next Enter for itself.
addEventListener("click", (event) => event.detail && event.target.closest("button, [type=checkbox], [type=range]")?.blur());
