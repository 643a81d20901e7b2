// The tools that take points on the viewer's image: the ruler, drawing a missed crack, and splitting a finding.
import { submitAction } from "./actions.js";
import { getElement, onEvent, setText } from "./dom.js";
import { fetchJson } from "./http.js";
import { toLatLng, toPoint } from "./plane-map.js";
import { formatDistanceMm } from "./quantities.js";
import { addSelectionGuard, getSelectedFinding } from "./selection.js";
import { formatNumber } from "./state.js";
import { addImageGuard, chooseTab, getActiveTab } from "./tabs.js";
import { showToast } from "./toast.js";
import { getImage, map, setClickHandler, updateViewer } from "./viewer.js";

const TOOL_COLOUR = "#ffe600";
const MIN_POINT_DISTANCE_PX = 2;
const INSTRUCTIONS = {
  ruler: "Click two points, or several along a crack.",
  draw: "Click along the missed crack, from one end to the other.",
  split: "Click once on each side of the crack to cut it. Or click round the part to split off.",
};
const FINISH_LABELS = { draw: "Save crack", split: "Split" };
const prompt = getElement("tool-prompt");
const [promptText, removePointButton, finishButton, cancelButton] = prompt.children;
const toolButtons = ["ruler", "draw"].map((name) => getElement("toolbar").querySelector(`[name=${name}]`));
map.createPane("tools");
const layers = L.layerGroup().addTo(map);
let [activeTool, points] = [null, []];

export const isToolActive = () => activeTool !== null;

function transformPoint(matrix, [x, y]) {
  const [u, v, w] = matrix.map((row) => row[0] * x + row[1] * y + row[2]);
  return [u / w, v / w];
}

// Returns the points in the pixels of the keyframe whose centre is nearest to them.
function convertToKeyframe(keyframes) {
  const candidates = keyframes.map(({ id, matrix, size_wh: [width, height] }) => {
    const converted = points.map((point) => transformPoint(matrix, point));
    return { id, converted, distance: Math.max(...converted.map(([x, y]) => Math.hypot(x / width - 0.5, y / height - 0.5))) };
  });
  return candidates.reduce((a, b) => (b.distance < a.distance ? b : a));
}

async function renderLength() {
  const [image, measuredPoints] = [getImage(), points];
  const length = points.slice(1).reduce((sum, [x, y], index) => sum + Math.hypot(x - points[index][0], y - points[index][1]), 0);
  let lengthMm = image.mm_per_unit && length * image.mm_per_unit;
  // The server also corrects for the lens and the viewing angle.
  if (image.isFrame) lengthMm = await fetchJson(`${image.url}/length?view_id=${image.view_id}&points=${JSON.stringify(points)}`).catch(() => lengthMm);
  if (points !== measuredPoints) return;
  const text = lengthMm ? formatDistanceMm(lengthMm) : `${length.toFixed(1)} px (no scale)`;
  setText(promptText, text);
  L.tooltip(toLatLng(points.at(-1)), { content: text, permanent: true, direction: "top", offset: [0, -8], className: "ruler-label" }).addTo(layers);
}

function renderTool() {
  prompt.hidden = !activeTool;
  getElement("viewer").classList.toggle("has-tool", Boolean(activeTool));
  for (const button of toolButtons) button.ariaPressed = button.name === activeTool;
  layers.clearLayers();
  if (!activeTool) return;
  setText(promptText, INSTRUCTIONS[activeTool]);
  Object.assign(finishButton, { hidden: activeTool === "ruler", disabled: points.length < 2, textContent: FINISH_LABELS[activeTool] });
  removePointButton.disabled = !points.length;
  setText(cancelButton, activeTool === "ruler" ? "Close" : "Cancel");
  const options = { pane: "tools", color: TOOL_COLOUR, weight: 2, interactive: false };
  (activeTool === "split" && points.length > 2 ? L.polygon : L.polyline)(points.map(toLatLng), options).addTo(layers);
  for (const point of points) L.circleMarker(toLatLng(point), { ...options, radius: 5, fill: false }).addTo(layers);
  if (activeTool === "ruler" && points.length > 1) renderLength();
}

function addPoint({ latlng, containerPoint }) {
  if (points.length && map.latLngToContainerPoint(toLatLng(points.at(-1))).distanceTo(containerPoint) < MIN_POINT_DISTANCE_PX) return;
  points = [...points, toPoint(latlng).map((value) => Number(value.toFixed(2)))];
  renderTool();
}

export function removeLastPoint() {
  points = points.slice(0, -1);
  renderTool();
}

function canLeaveTool() {
  const hasDrawing = activeTool === "draw" && points.length > 1;
  if (hasDrawing) showToast("Save or cancel the drawing first.", true);
  return !hasDrawing;
}

// A null `tool`, or the active one, closes the tool.
export function toggleTool(tool) {
  if (tool === "draw" && toolButtons[1].disabled) return;
  if (tool && tool !== activeTool && !canLeaveTool()) return;
  const isViewerVisible = ["frame", "mosaic"].includes(getActiveTab());
  if (tool && !isViewerVisible) chooseTab(getSelectedFinding() ? "frame" : "mosaic");
  [activeTool, points] = [tool === activeTool ? null : tool, []];
  setClickHandler(activeTool && addPoint);
  map.doubleClickZoom[activeTool ? "disable" : "enable"]();
  renderTool();
  if (activeTool) getElement("stage").scrollIntoView({ block: "nearest" });
  else updateViewer();
}

export function finishTool() {
  const [image, finding] = [getImage(), getSelectedFinding()];
  if (activeTool === "ruler") points = [];
  if (points.length < 2) return renderTool();
  if (!image.keyframes.length) return showToast("This frame is not placed on a surface yet. Use the mosaic instead.", true);
  const { id, converted } = convertToKeyframe(image.keyframes);
  const options = { query: image.is_keyframe ? "&is_distorted" : "", selectsResult: true };
  if (activeTool === "draw") {
    submitAction(image.daemonIndex, { type: "draw", keyframe_id: id, centreline: [converted] }, "Draw a crack", options);
  } else if (finding) {
    const request = { type: "split", finding_id: finding.id, keyframe_id: id, points: converted };
    submitAction(image.daemonIndex, request, `Split finding ${formatNumber(finding)}`, { ...options, findingIds: [finding.id] });
  }
  toggleTool(null);
}

for (const button of toolButtons) button.onclick = () => toggleTool(button.name);
getElement("review").split.onclick = () => toggleTool("split");
removePointButton.onclick = removeLastPoint;
finishButton.onclick = finishTool;
cancelButton.onclick = () => toggleTool(null);
map.on("dblclick", () => activeTool === "draw" && finishTool());
addSelectionGuard(canLeaveTool);
addImageGuard(canLeaveTool);
onEvent("image-changed", () => {
  points = [];
  renderTool();
});
onEvent("selection-changed", () => activeTool === "split" && toggleTool(null));
