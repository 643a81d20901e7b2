// The zoomable image: the whole frame of the selected finding, or the mosaic of a surface, with the cracks on it.
import { CrackLayer, createCentreline, listSegmentsOutside } from "./crack-layer.js";
import { renderDetailFields } from "./detail.js";
import { debounceCalls, emitEvent, getElement, onEvent, setSelectOptions } from "./dom.js";
import { getFinding } from "./findings.js";
import { fetchJson, isClientError } from "./http.js";
import { isListed } from "./list.js";
import { createPlaneMap, fitBounds, toBounds, toImageBounds, toLatLng } from "./plane-map.js";
import { formatCount } from "./quantities.js";
import { checkedKeys, getSelectedFinding, getSelectedKey, selectFinding, setChecked } from "./selection.js";
import { formatNumber, getDaemonIndex, getDecision, getStore, surfaces } from "./state.js";
import { canLeaveImage, getActiveTab } from "./tabs.js";
import { createTileLayer } from "./tile-layer.js";

const LEVEL_COLOURS = { worst: "#e0261c", middle: "#d97000", mildest: "#1e8c42", undetermined: "#8450d6", ungraded: "#1470c8" };
const [REJECTED_COLOUR, SELECTED_COLOUR, CHECKED_COLOUR] = ["#5c6670", "#00e5ff", "#c2008f"];
const SUBSTITUTE_MESSAGE = "The original is not available, so stored images are shown in its place.";
const CRACK_PADDING_PX = 70;
const [REDRAW_DELAY_MS, MAX_REDRAW_DELAY_MS, RETRY_DELAY_MS] = [300, 1500, 1500];
const [imageChoice, message] = [getElement("image-choice"), getElement("viewer-message")];
const getToolbarButton = (name) => getElement("toolbar").querySelector(`[name=${name}]`);

// The image that is shown: the server's model, with `id`, `daemonIndex`, `url`, `tileUrl`, `bounds` and `isFrame`.
let image = null;
// `outline` is the selected crack's, and is known only inside `cropBoxes`, the boxes of its evidence crops.
let [tileLayer, outline, cropBoxes] = [null, [], []];
let [chosenSurfaceKey, chosenView] = [null, {}];
let [requestedSignature, abortController] = [null, null];
// While the map has this zoom, it keeps showing the whole image as that grows or the window is resized.
let fittedZoom = null;
let hasSubstituteTiles = false;
let [isOutlineVisible, mustShowSelection, clickHandler] = [true, true, null];

export const map = createPlaneMap(getElement("viewer"), () => image?.mm_per_unit);
export const getImage = () => image;
// While a tool has a handler, clicks go to it and the image is not replaced by a newer layout.
export const setClickHandler = (handler) => (clickHandler = handler);

map.createPane("evidence");
const evidenceLayers = L.layerGroup().addTo(map);
const selectionLayers = L.layerGroup().addTo(map);
const crackLayer = new CrackLayer(map, (key) => {
  const finding = getFinding(key);
  if (!finding || !isOutlineVisible) return null;
  const isSecondary = getDecision(finding) === "rejected" || !isListed(key);
  const colour = checkedKeys.has(key) ? CHECKED_COLOUR : isSecondary ? REJECTED_COLOUR : LEVEL_COLOURS[finding.severity_level];
  return { colour, label: formatNumber(finding), isDashed: isSecondary, hasLine: !(outline.length && key === image?.findingKey) };
});
const scheduleRedraw = debounceCalls(() => crackLayer.drawCracks(), REDRAW_DELAY_MS, MAX_REDRAW_DELAY_MS);

function setMessage(text) {
  Object.assign(message, { textContent: text, hidden: !text });
}

function renderSelection() {
  selectionLayers.clearLayers();
  const crack = crackLayer.getCrack(getSelectedKey());
  getToolbarButton("fit-crack").disabled = !crack;
  if (!isOutlineVisible) return;
  if (outline.length) {
    L.polygon(outline.map((polygon) => polygon.map(toLatLng)), { color: SELECTED_COLOUR, weight: 1.5, fill: false, interactive: false }).addTo(selectionLayers);
    // A long crack, as in an orthomosaic, continues beyond its crop.
    const segments = listSegmentsOutside(crack?.polylines ?? [], cropBoxes);
    if (segments.length) createCentreline(segments, { color: SELECTED_COLOUR, weight: 2.5, className: "uncropped-centreline" }).addTo(selectionLayers);
  } else if (crack) {
    createCentreline(crack.polylines, { color: SELECTED_COLOUR, weight: 11, opacity: 0.75 }).addTo(selectionLayers);
  }
}

export function fitImage() {
  if (!image) return;
  fitBounds(map, image.bounds, image.native_zoom + 1, 4);
  fittedZoom = map.getZoom();
}

export function fitCrack() {
  const crack = crackLayer.getCrack(getSelectedKey());
  if (!crack) return;
  const paddingPx = Math.min(CRACK_PADDING_PX, map.getSize().y / 8);
  const fillsImage = map.getBoundsZoom(toBounds(crack.box), false, [2 * paddingPx, 2 * paddingPx]) <= map.getBoundsZoom(image.bounds);
  if (fillsImage) fitImage();
  else fitBounds(map, toBounds(crack.box), image.native_zoom + 0.5, paddingPx);
}

export function toggleOutline() {
  getToolbarButton("outline").ariaPressed = isOutlineVisible = !isOutlineVisible;
  crackLayer.drawCracks();
  renderSelection();
}

function showImage(newImage) {
  const [isNewImage, hasNewTiles] = [newImage.id !== image?.id, newImage.tileUrl !== image?.tileUrl];
  if (hasNewTiles) tileLayer?.remove();
  if (isNewImage || newImage.findingKey !== image.findingKey) evidenceLayers.clearLayers();
  [image, outline] = [newImage, []];
  hasSubstituteTiles &&= !hasNewTiles;
  setMessage(hasSubstituteTiles ? SUBSTITUTE_MESSAGE : "");
  getElement("viewer").classList.remove("loading");
  map.invalidateSize({ animate: false });
  if (image.cracks) crackLayer.setCracks(image.cracks.map(([id, polylines]) => [`${image.daemonIndex}/${id}`, polylines]));
  map.options.minZoom = -24; // `getBoundsZoom` clamps its result.
  Object.assign(map.options, { minZoom: Math.min(map.getBoundsZoom(image.bounds), 0) - 1, maxZoom: image.native_zoom + 4 });
  if ((isNewImage || (hasNewTiles && map.getZoom() === fittedZoom)) && !(image.isFrame && crackLayer.getCrack(getSelectedKey()))) fitImage();
  else if (image.isFrame && (isNewImage || mustShowSelection)) fitCrack();
  if (!image.isFrame && mustShowSelection) revealSelection();
  mustShowSelection = false;
  if (hasNewTiles) {
    tileLayer = createTileLayer(image.tileUrl, image.bounds, image.native_zoom).addTo(map);
    tileLayer.once("substitute", () => {
      if (image.tileUrl !== newImage.tileUrl) return;
      hasSubstituteTiles = true;
      setMessage(SUBSTITUTE_MESSAGE);
    });
  }
  getToolbarButton("draw").disabled = !image.keyframes.length;
  map.fire("scalechange");
  renderSelection();
  if (isNewImage) emitEvent("image-changed");
}

// On a mosaic, the view moves only if the selected crack is outside it or too small to see.
function revealSelection() {
  const crack = crackLayer.getCrack(getSelectedKey());
  if (!crack) return;
  const sizePx = 2 ** map.getZoom() * Math.max(crack.box[2] - crack.box[0], crack.box[3] - crack.box[1]);
  if (sizePx < 20 || !map.getBounds().contains(toBounds(crack.box))) fitCrack();
}

async function loadFrame(finding, shapeVersion, signal) {
  const daemonIndex = getDaemonIndex(finding.key);
  const url = `daemons/${daemonIndex}/findings/${finding.id}`;
  const hasCurrentCracks = image?.isFrame && image.daemonIndex === daemonIndex && image.shapeVersion === shapeVersion;
  const query = `view_id=${chosenView.key === finding.key ? chosenView.id : ""}&cached_view_id=${hasCurrentCracks ? image.view_id : ""}`;
  const model = await fetchJson(`${url}/frame?${query}`, { signal });
  const id = `${daemonIndex}/${model.view_id}`;
  // The URL names a finding, but the tiles of a frame are the same for all its findings.
  const tileUrl = image?.id === id && hasCurrentCracks ? image.tileUrl : `${url}/tile?view_id=${model.view_id}&store_id=${getStore(daemonIndex).id}`;
  const labels = model.views.map(([viewId, name], index) => [viewId, model.views.length > 1 ? `View ${index + 1} of ${model.views.length}: ${name}` : name]);
  setSelectOptions(imageChoice, labels, model.view_id);
  showImage({ ...model, id, daemonIndex, url, tileUrl, shapeVersion, findingKey: finding.key, isFrame: true, native_zoom: 0, bounds: toImageBounds([0, 0, ...model.size_wh]) });
  // The evidence crops have full resolution even if the original is gone, and arrive sooner than the tiles.
  const crops = await Promise.all(
    model.evidence_ids.map((evidenceId) => fetchJson(`daemons/${daemonIndex}/evidence/${evidenceId}`, { signal }).catch((error) => (isClientError(error) ? [] : Promise.reject(error)))),
  );
  evidenceLayers.clearLayers();
  for (const crop of crops.flat()) L.imageOverlay(crop.image_url, toImageBounds(crop.bbox_xyxy), { pane: "evidence" }).addTo(evidenceLayers);
  outline = crops.flat().flatMap((crop) => crop.outline);
  cropBoxes = crops.flat().map((crop) => crop.bbox_xyxy);
  crackLayer.drawCracks();
  renderSelection();
}

const listSurfaceKeys = () => [...surfaces].sort(([, a], [, b]) => b.image_count - a.image_count).map(([key]) => key);

async function loadMosaic(surfaceKey, shapeVersion, signal) {
  const daemonIndex = getDaemonIndex(surfaceKey);
  const url = `daemons/${daemonIndex}/surfaces/${encodeURIComponent(surfaces.get(surfaceKey).name)}`;
  const model = await fetchJson(`${url}/mosaic`, { signal });
  setSelectOptions(imageChoice, listSurfaceKeys().map((key) => [key, `Surface ${surfaces.get(key).name}, ${formatCount(surfaces.get(key).image_count, "image")}`]), surfaceKey);
  showImage({ ...model, id: surfaceKey, daemonIndex, url, shapeVersion, tileUrl: `${url}/tile?version=${model.version}`, isFrame: false, bounds: toBounds(model.bbox_xyxy) });
}

// Loads what the tab and the selection call for, unless it has been requested already.
export async function updateViewer() {
  const [tab, finding] = [getActiveTab(), getSelectedFinding()];
  if (!surfaces.has(chosenSurfaceKey) || (finding && mustShowSelection)) {
    const surfaceKeys = finding?.surfaces.map((name) => `${getDaemonIndex(finding.key)}/${name}`).filter((key) => surfaces.has(key)) ?? [];
    if (!surfaceKeys.includes(chosenSurfaceKey)) chosenSurfaceKey = surfaceKeys[0] ?? listSurfaceKeys()[0];
  }
  const surfaceKey = tab === "mosaic" ? chosenSurfaceKey : null;
  const shapeVersions = [surfaceKey, finding?.key].map((key) => key && getStore(getDaemonIndex(key))?.shape_version);
  const signature = JSON.stringify([tab, surfaceKey, finding?.key, finding?.evidence_id, chosenView, !clickHandler && shapeVersions]);
  if (signature === requestedSignature) return;
  const hasCurrentMosaic = surfaceKey && image?.id === surfaceKey && (clickHandler || image.shapeVersion === shapeVersions[0]);
  requestedSignature = signature;
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  // The previous finding's image must never appear to belong to this one.
  getElement("viewer").classList.toggle("loading", tab === "frame" ? image?.findingKey !== finding?.key : image?.id !== surfaceKey);
  // The list and the panel are painted first, so that a key is answered at once.
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  if (signal.aborted) return;
  if (hasCurrentMosaic) {
    if (mustShowSelection) revealSelection();
    mustShowSelection = false;
    renderSelection();
  }
  try {
    await Promise.all([
      surfaceKey && !hasCurrentMosaic && loadMosaic(surfaceKey, shapeVersions[0], signal),
      finding && tab === "frame" && loadFrame(finding, shapeVersions[1], signal),
      finding && fetchJson(`daemons/${getDaemonIndex(finding.key)}/findings/${finding.id}/fields`, { signal }).then(renderDetailFields),
    ]);
  } catch (error) {
    if (signal.aborted) return;
    setMessage(isClientError(error) ? `The image cannot be shown: ${error.message}.` : "The image will appear when the connection is back.");
    setTimeout(reloadViewer, RETRY_DELAY_MS, signature);
  }
}

export function reloadViewer(signature = requestedSignature) {
  if (signature !== requestedSignature) return;
  requestedSignature = null;
  updateViewer();
}

export function showNextView() {
  if (getActiveTab() !== "frame") return;
  imageChoice.selectedIndex = (imageChoice.selectedIndex + 1) % imageChoice.length;
  imageChoice.onchange();
}

imageChoice.onchange = () => {
  if (!canLeaveImage()) return void (imageChoice.value = image.isFrame ? image.view_id : image.id);
  if (getActiveTab() === "frame") chosenView = { key: getSelectedKey(), id: imageChoice.value };
  else chosenSurfaceKey = imageChoice.value;
  updateViewer();
};
map.on("click", (event) => {
  if (clickHandler) return clickHandler(event);
  const key = crackLayer.findCrack(event);
  if (!key || !getFinding(key)) return;
  const { shiftKey, ctrlKey, metaKey } = event.originalEvent;
  if (checkedKeys.size || shiftKey || ctrlKey || metaKey) return setChecked([key], !checkedKeys.has(key));
  if (image.isFrame) chosenView = { key, id: image.view_id };
  selectFinding(key, { keepsView: true });
});
map.on("resize", () => map.getZoom() === fittedZoom && setTimeout(fitImage));
map.boxZoom.disable(); // Shift and a click tick a crack.
onEvent("selection-changed", ({ keepsView }) => {
  mustShowSelection = !keepsView;
  renderDetailFields([]);
  reloadViewer();
});
onEvent("tab-changed", () => {
  mustShowSelection = true;
  queueMicrotask(updateViewer);
});
onEvent("units-changed", () => reloadViewer());
onEvent("reconnected", () => {
  if (image) image.shapeVersion = null;
  reloadViewer();
});
for (const name of ["findings-changed", "checked-changed", "list-sorted"]) onEvent(name, scheduleRedraw);
getToolbarButton("fit-crack").onclick = fitCrack;
getToolbarButton("fit-image").onclick = fitImage;
getToolbarButton("native-zoom").onclick = () => image && map.setZoom(image.native_zoom);
getToolbarButton("outline").onclick = toggleOutline;
