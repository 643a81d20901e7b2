// Long-polls the server for changes to the view state, and dispatches each change by its kind.
import { createElement, emitEvent, getElement, renderIfChanged, setText, sleepMs } from "./dom.js";
import { refreshFindings } from "./findings.js";
import "./flight-map.js";
import { fetchJson } from "./http.js";
import { hideLoginForm } from "./login.js";
import { removeAppliedItems, sendItems } from "./outbox.js";
import { formatInteger, getUnits, setUnits } from "./quantities.js";
import "./report.js";
import "./save-state.js";
import "./shortcuts.js";
import { clearSources, renderSources, updatePreview, updateSource } from "./sources.js";
import { daemons, flightPaths, gaps, storedFindings, stores, surfaces } from "./state.js";
import { updateViewer } from "./viewer.js";

const MAX_GAP_ROWS = 200;
const FIRST_POLL_TIMEOUT_MS = 60000;
const POLL_TIMEOUT_MS = 5000;
const RETRY_DELAY_MS = 500;
const MAPS_BY_KIND = { daemon: daemons, store: stores, finding: storedFindings, surface: surfaces, gap: gaps, flight_path: flightPaths };
let wasConnected = true;

// Returns a promise only for a preview, whose image must be decoded. A null `value` removes the entry.
function applyChange(kind, key, value, createdMs) {
  if (kind === "preview") return updatePreview(key, value, createdMs);
  if (kind === "source") return updateSource(key, value, createdMs);
  if (kind === "finding" && value) value.key = key;
  if (value) MAPS_BY_KIND[kind]?.set(key, value);
  else MAPS_BY_KIND[kind]?.delete(key);
}

function renderConnection(serverError) {
  const daemonStates = [...daemons.keys()].sort().map((key) => daemons.get(key));
  const failures = daemonStates.filter(({ error }) => error && error !== "connecting").map(({ name, error }) => `${name}: ${error}.`);
  const problem = serverError ? "The dashboard's server does not answer, so nothing here is current." : failures.join(" ");
  getElement("offline").hidden = !problem || serverError?.status === 401;
  setText(getElement("offline"), `${problem} Changes are kept, and are stored when it is back.`);
  renderIfChanged(getElement("daemons"), daemonStates, () =>
    daemonStates.map(({ name, error }) => createElement("span", { className: error && error !== "connecting" ? "failed" : "" }, error ? `${name}: ${error}` : name)),
  );
  const isConnected = !serverError && daemonStates.every(({ error }) => !error);
  if (isConnected && !wasConnected) emitEvent("reconnected");
  wasConnected = isConnected;
}

function renderGaps() {
  const newestGaps = [...gaps.values()].slice(-MAX_GAP_ROWS).reverse();
  const rows = newestGaps.map(({ reason, source, time_range: timeRange, position }) =>
    createElement("li", {}, createElement("b", {}, reason), ` in ${[source, timeRange, position].filter(Boolean).join(", ")}`),
  );
  getElement("gaps").replaceChildren(...rows);
  const limitText = gaps.size > MAX_GAP_ROWS ? ` These are the last ${MAX_GAP_ROWS} of ${formatInteger(gaps.size)}.` : "";
  setText(getElement("gap-count"), `Cracks may have been missed in these parts of the footage.${limitText}`);
}

// Totals and filters cover all daemons, so they use inches only if every report does.
function updateUnits() {
  const units = stores.size && stores.values().every((store) => store.units === "in") ? "in" : "mm";
  if (units === getUnits()) return;
  setUnits(units);
  emitEvent("units-changed");
}

async function applyUpdate(update, isNewEpoch, sentMs) {
  const changedKinds = new Set(isNewEpoch ? Object.keys(MAPS_BY_KIND) : update.changes.map(([kind]) => kind));
  if (isNewEpoch) {
    for (const map of Object.values(MAPS_BY_KIND)) map.clear();
    clearSources();
  }
  const previewPromises = update.changes.map(([kind, key, value, ageS]) => applyChange(kind, key, value, sentMs - 1000 * ageS)).filter(Boolean);
  if (changedKinds.has("finding") || changedKinds.has("store")) {
    updateUnits();
    refreshFindings();
    removeAppliedItems();
    sendItems();
  }
  if (changedKinds.has("gap")) renderGaps();
  if (changedKinds.has("gap") || changedKinds.has("flight_path")) emitEvent("flight-path-changed");
  await Promise.all(previewPromises);
  renderSources();
  renderConnection(null);
  updateViewer();
}

async function pollChanges() {
  let epoch = "none";
  let version = 0;
  let timeoutMs = FIRST_POLL_TIMEOUT_MS;
  for (;;) {
    const requestedMs = performance.now();
    const update = await fetchJson(`changes/${epoch}/${version}`, { signal: AbortSignal.timeout(timeoutMs) }).catch(renderConnection);
    // After a failure, the reply may hold the whole state.
    timeoutMs = update ? POLL_TIMEOUT_MS : FIRST_POLL_TIMEOUT_MS;
    // A new epoch means that the server has restarted. Until it has loaded a store, the page keeps what it has.
    const isLoading = update?.epoch !== epoch && stores.size > 0 && !update?.changes.some(([kind]) => kind === "store");
    if (update) hideLoginForm();
    if (!update || isLoading) {
      await sleepMs(RETRY_DELAY_MS);
      continue;
    }
    // The send time is derived from the request time, so that time spent in a network buffer adds to each entry's age.
    await applyUpdate(update, update.epoch !== epoch, requestedMs + 1000 * update.waited_s).catch(reportError);
    ({ epoch, version } = update);
    // A hidden tab stops polling, so that the daemon can stop encoding previews.
    if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

pollChanges();
