// Chooses what the centre of the page shows. Until the reviewer picks a tab, that is the live video, and then the mosaic.
import { emitEvent, getElement, onEvent, setText } from "./dom.js";
import { getParameter, setParameter } from "./location.js";
import { getSelectedFinding } from "./selection.js";
import { countSources } from "./sources.js";
import { flightPaths, gaps, storedFindings, stores, surfaces } from "./state.js";

const PANE_IDS = { live: "live-pane", frame: "viewer-pane", mosaic: "viewer-pane", flight: "flight-pane", gaps: "gaps-pane" };
const buttons = [...getElement("tabs").querySelectorAll("[name]")];
const imageGuards = [];
let activeTab = null;

export const getActiveTab = () => activeTab;

// `callback` is called before the reviewer chooses another image, and returns false if that would lose their input.
export const addImageGuard = (callback) => imageGuards.push(callback);
export const canLeaveImage = () => imageGuards.every((canLeave) => canLeave());

export function chooseTab(name) {
  if (name !== activeTab && !canLeaveImage()) return;
  setParameter("tab", name);
  renderTabs();
}

export function renderTabs() {
  const { totalCount, runningCount, problemCount } = countSources();
  const availability = {
    live: totalCount > 0 || (stores.size > 0 && !storedFindings.size && !surfaces.size),
    frame: Boolean(getSelectedFinding()),
    mosaic: surfaces.size > 0,
    flight: flightPaths.size > 0,
    gaps: gaps.size > 0,
  };
  const preferredTabs = [getParameter("tab"), "frame", runningCount > 0 && "live", "mosaic", "flight", "live"];
  const tab = preferredTabs.find((name) => availability[name]) ?? null;
  for (const button of buttons) {
    Object.assign(button, { hidden: !availability[button.name] && button.name !== "frame", disabled: !availability[button.name], ariaPressed: button.name === tab });
  }
  const liveButton = buttons.find((button) => button.name === "live");
  setText(liveButton, runningCount || !totalCount ? "Live" : "Sources");
  liveButton.className = problemCount ? "has-problem" : runningCount ? "is-live" : "";
  if (tab === activeTab) return;
  activeTab = tab;
  for (const id of Object.values(PANE_IDS)) getElement(id).hidden = id !== PANE_IDS[tab];
  emitEvent("tab-changed");
}

for (const button of buttons) button.onclick = () => chooseTab(button.name);
onEvent("sources-rendered", renderTabs);
onEvent("selection-changed", ({ keepsView }) => {
  const finding = getSelectedFinding();
  const isVisible = { mosaic: finding?.surfaces.length, flight: finding?.position }[activeTab];
  if (finding) chooseTab(isVisible && (keepsView || getParameter("tab") === activeTab) ? activeTab : "frame");
  else renderTabs();
});
