// Keyboard shortcuts, their help dialog, and the guard against double clicks.
import { redoAction, undoAction } from "./actions.js";
import { clearChecked, editCheckedFindings } from "./bulk.js";
import { decideSelectedFinding, setSelectedType } from "./detail.js";
import { createElement, getElement } from "./dom.js";
import { moveSelection } from "./list.js";
import { checkedKeys, getSelectedKey, listCheckedFindings, selectFinding, setChecked } from "./selection.js";
import { TYPE_LABELS } from "./state.js";
import { chooseTab, getActiveTab } from "./tabs.js";
import { focusField, saveDrafts } from "./text-fields.js";
import { finishTool, isToolActive, removeLastPoint, toggleTool } from "./tools.js";
import { fitCrack, fitImage, map, showNextView, toggleOutline } from "./viewer.js";

const DOUBLE_CLICK_INTERVAL_MS = 400;
// After a click on one of these, the same position holds another finding or another control.
const SINGLE_CLICK_SELECTOR = "#decision-buttons button, [name=undecided], [name=separate], [name=finish], #bulk-bar button, #notes button";

const decide = (decision) => (listCheckedFindings().length ? editCheckedFindings({ decision }) : decideSelectedFinding(decision));
const undo = () => (isToolActive() ? removeLastPoint() : saveDrafts() && undoAction());
const redo = () => saveDrafts() && redoAction();
const cancel = () => (isToolActive() ? toggleTool(null) : checkedKeys.size ? clearChecked() : selectFinding(null));

// Each is [label of the keys, description, handlers by key]. Only `REPEATABLE_KEYS` repeat while they are held.
const SHORTCUTS = [
  ["J, K, ↓, ↑", "Next and previous finding", { j: () => moveSelection(1), arrowdown: () => moveSelection(1), k: () => moveSelection(-1), arrowup: () => moveSelection(-1) }],
  ["A, R", "Accept or reject, and go to the next. With ticked findings, decide all of them.", { a: () => decide("accepted"), r: () => decide("rejected") }],
  ["U, Y", "Undo and redo your own last action", { u: undo, y: redo }],
  ["X", "Tick the finding", { x: () => getSelectedKey() && setChecked([getSelectedKey()], !checkedKeys.has(getSelectedKey())) }],
  ["G, N", "Gauge reading, note. Enter saves, and Escape cancels.", { g: () => focusField("gauge"), n: () => focusField("note") }],
  ["1 to 5", Object.values(TYPE_LABELS).join(", "), Object.fromEntries(Object.keys(TYPE_LABELS).map((type, index) => [index + 1, () => setSelectedType(type)]))],
  ["M, V", "Frame or mosaic; next view", { m: () => chooseTab(getActiveTab() === "mosaic" ? "frame" : "mosaic"), v: showNextView }],
  ["C, W, +, −", "Zoom to the crack, to the whole image, in and out", { c: fitCrack, w: fitImage, "+": () => map.zoomIn(), "=": () => map.zoomIn(), "-": () => map.zoomOut() }],
  ["O", "Outlines on or off", { o: toggleOutline }],
  ["L, D, S", "Ruler, draw, split. Enter finishes, and Backspace removes a point.", { l: () => toggleTool("ruler"), d: () => toggleTool("draw"), s: () => getSelectedKey() && toggleTool("split") }],
  ["Escape", "Close the tool, or clear the ticks or the selection", { escape: cancel }],
  ["?", "This list", { "?": () => getElement("help-dialog").showModal() }],
];
const HANDLERS = new Map(SHORTCUTS.flatMap(([, , handlers]) => Object.entries(handlers)));
const TOOL_HANDLERS = new Map(Object.entries({ enter: finishTool, backspace: removeLastPoint }));
const REPEATABLE_KEYS = ["j", "k", "arrowdown", "arrowup"];

function findHandler(event, key) {
  if (event.altKey) return null;
  if (event.ctrlKey || event.metaKey) return key === "y" || (key === "z" && event.shiftKey) ? redo : key === "z" ? undo : null;
  // A focused menu keeps its arrow keys. A letter would otherwise change its value.
  if (event.target.matches("select") && key.length > 1) return null;
  return (isToolActive() && TOOL_HANDLERS.get(key)) || HANDLERS.get(key);
}

document.addEventListener("keydown", (event) => {
  if (!event.key || document.querySelector("dialog[open]")) return;
  const key = event.key.toLowerCase();
  if (event.target.matches("input:not([type=checkbox]), textarea")) {
    // A line break, or the end of an IME composition, must not turn the rest of the text into shortcuts.
    if (["enter", "escape"].includes(key) && !event.isComposing && !event.target.matches("textarea")) event.target.blur();
    return;
  }
  const handler = findHandler(event, key);
  if (!handler) return;
  event.preventDefault();
  // A clicked button keeps the focus, and Enter or Space would press it again for another finding.
  document.activeElement.blur();
  if (!event.repeat || REPEATABLE_KEYS.includes(key)) handler();
});

let lastGuardedClick = null;
document.addEventListener(
  "click",
  (event) => {
    const { timeStamp, clientX, clientY } = lastGuardedClick ?? {};
    const isNearby = Math.hypot(event.clientX - clientX, event.clientY - clientY) < 30;
    // A touch screen may not count taps in `detail`, and a system's double-click interval may be longer than ours.
    if (isNearby && (event.timeStamp - timeStamp < DOUBLE_CLICK_INTERVAL_MS || event.detail === 2)) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      lastGuardedClick = event.target.closest(SINGLE_CLICK_SELECTOR) ? event : null;
    }
  },
  { capture: true },
);

getElement("undo").onclick = undo;
getElement("redo").onclick = redo;
getElement("open-help").onclick = HANDLERS.get("?");
getElement("shortcuts").append(...SHORTCUTS.flatMap(([keys, description]) => [createElement("dt", {}, keys), createElement("dd", {}, description)]));
