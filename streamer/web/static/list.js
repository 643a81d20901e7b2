// The list of findings. Only the visible rows exist in the DOM.
// While someone reviews, no row moves: new findings are appended, and a removed finding leaves a placeholder.
import { createElement, debounceCalls, emitEvent, getElement, onEvent, renderIfChanged, setText } from "./dom.js";
import { buildComparator, buildFilter, renderFilters } from "./filters.js";
import { getFinding, listFindings } from "./findings.js";
import { formatEnteredWidthMm, formatInteger } from "./quantities.js";
import { checkedKeys, getSelectedKey, selectFinding, setChecked } from "./selection.js";
import { formatNumber, formatType, getCrackType, getDaemonIndex, getDecision, storedFindings, stores } from "./state.js";

// The same as the height of a row in dashboard.css.
const ROW_HEIGHT_PX = 76;
const OVERSCAN_ROWS = 3;
const [SUMMARY_DELAY_MS, MAX_SUMMARY_DELAY_MS] = [300, 3000];
const THUMBNAIL_RETRY_DELAY_MS = 3000;
const DECISION_LABELS = { accepted: "✓ Accepted", rejected: "✗ Rejected" };
const [viewport, list] = [getElement("list-viewport"), getElement("findings")];
const rowsByKey = new Map();
let listedKeys = [];
let listedKeySet = new Set();
let lastCheckedKey = null;
let knownFindingCount = 0;

const listExistingKeys = () => listedKeys.filter((key) => storedFindings.has(key));
// A row stays listed after an edit has made it fail the filters.
const listMatchingKeys = () => listExistingKeys().map(getFinding).filter(buildFilter()).map((finding) => finding.key);
const isInUse = () => getSelectedKey() || checkedKeys.size || viewport.scrollTop > 0 || list.matches(":hover");

function createSummary(finding) {
  const gaugeMm = !finding.is_gauge_partial && finding.review?.gauge_mm;
  const isEntered = ["reviewer", "gauge"].includes(finding.grade_source);
  const state = finding.isPending ? "Pending…" : DECISION_LABELS[getDecision(finding)];
  return [
    createElement(
      "p",
      {},
      createElement("b", {}, createElement("span", { className: finding.number ? "number" : "muted" }, `${finding.number ? "#" : ""}${formatNumber(finding)}`), ` ${formatType(getCrackType(finding))}`),
      createElement("span", { className: `grade ${finding.severity_level}`, title: isEntered ? "Entered by a reviewer" : "" }, finding.grade, isEntered && " ✎"),
    ),
    createElement("p", {}, createElement("span", {}, gaugeMm ? `${formatEnteredWidthMm(gaugeMm)} by gauge` : finding.measured_width, ` × ${finding.measured_length.replace(/ ± \S+/, "")}`)),
    createElement(
      "p",
      { className: "muted" },
      createElement("span", { title: finding.sources[0] }, finding.sources[0]),
      state && createElement("span", { className: "decision" }, state),
    ),
  ];
}

function createRow(key) {
  const checkbox = createElement("input", { type: "checkbox" });
  const image = createElement("img", { alt: "" });
  image.onerror = () => setTimeout(() => image.hasAttribute("src") && image.setAttribute("src", image.getAttribute("src")), THUMBNAIL_RETRY_DELAY_MS);
  const summary = createElement("div");
  const row = createElement("li", { parts: { checkbox, image, summary } }, createElement("label", {}, checkbox), image, summary);
  row.dataset.id = key.slice(key.indexOf("/") + 1);
  row.onclick = (event) => {
    if (!getFinding(key) || event.target.matches("label")) return;
    if (event.target !== checkbox && !(event.shiftKey || event.ctrlKey || event.metaKey)) return selectFinding(key);
    const [start, end] = [event.shiftKey ? (lastCheckedKey ?? getSelectedKey()) : key, key].map((other) => listedKeys.indexOf(other));
    lastCheckedKey = key;
    setChecked(start < 0 ? [key] : listedKeys.slice(Math.min(start, end), Math.max(start, end) + 1), !checkedKeys.has(key));
  };
  return row;
}

function renderRow(row, key, index) {
  const [finding, { checkbox, image, summary }] = [getFinding(key), row.parts];
  row.style.top = `${index * ROW_HEIGHT_PX}px`;
  row.ariaCurrent = key === getSelectedKey();
  row.className = finding ? `${getDecision(finding)}${finding.isPending ? " pending" : ""}` : "removed";
  checkbox.checked = checkedKeys.has(key);
  if (!finding) return renderIfChanged(summary, null, () => ["Merged or removed"]);
  checkbox.ariaLabel = `Tick finding ${formatNumber(finding)}`;
  const thumbnailUrl = `daemons/${getDaemonIndex(key)}/thumbnails/${finding.evidence_id}`;
  if (image.getAttribute("src") !== thumbnailUrl) image.src = thumbnailUrl;
  renderIfChanged(summary, finding, () => createSummary(finding));
}

function renderRows() {
  list.style.height = `${listedKeys.length * ROW_HEIGHT_PX}px`;
  const start = Math.max(Math.floor(viewport.scrollTop / ROW_HEIGHT_PX) - OVERSCAN_ROWS, 0);
  const visibleKeys = listedKeys.slice(start, start + Math.ceil(viewport.clientHeight / ROW_HEIGHT_PX) + 2 * OVERSCAN_ROWS);
  for (const [key, row] of rowsByKey) {
    if (visibleKeys.includes(key)) continue;
    row.parts.image.removeAttribute("src"); // This cancels the request.
    row.remove();
    rowsByKey.delete(key);
  }
  visibleKeys.forEach((key, offset) => {
    if (!rowsByKey.has(key)) rowsByKey.set(key, createRow(key));
    const row = rowsByKey.get(key);
    renderRow(row, key, start + offset);
    if (list.children[offset] !== row) list.insertBefore(row, list.children[offset] ?? null);
  });
}

function renderSummary() {
  const [listedCount, totalCount] = [listExistingKeys().length, storedFindings.size];
  setText(getElement("finding-count"), [...new Set([listedCount, totalCount])].map(formatInteger).join(" of "));
  setText(getElement("list-message"), listedKeys.length ? "" : totalCount ? "No finding matches the filters." : stores.size ? "No cracks have been found." : "Loading the inspection…");
  const [findings, matchesFilters, compareFindings] = [listedKeys.map(getFinding), buildFilter(), buildComparator()];
  const isSorted = findings.every((finding, index) => finding && matchesFilters(finding) && (!index || compareFindings(findings[index - 1], finding) < 0));
  getElement("refresh-order").classList.toggle("invisible", isSorted);
  renderFilters();
}

// This visits every finding, so it waits for a pause in the reviewer's keys.
const scheduleSummary = debounceCalls(
  () => {
    appendNewFindings();
    renderRows();
    renderSummary();
  },
  SUMMARY_DELAY_MS,
  MAX_SUMMARY_DELAY_MS,
);

function sortList() {
  listedKeys = listFindings().filter(buildFilter()).sort(buildComparator()).map((finding) => finding.key);
  listedKeySet = new Set(listedKeys);
  knownFindingCount = storedFindings.size;
  // An action on many findings must not reach any that the filters hide.
  if (checkedKeys.size) setChecked([...checkedKeys].filter((key) => !listedKeySet.has(key)), false);
  renderSummary();
  renderRows();
  emitEvent("list-sorted");
}

function appendNewFindings() {
  knownFindingCount = storedFindings.size;
  const matchesFilters = buildFilter();
  for (const key of storedFindings.keys()) {
    if (listedKeySet.has(key) || !matchesFilters(getFinding(key))) continue;
    listedKeys.push(key);
    listedKeySet.add(key);
  }
}

function scrollToSelection() {
  const index = listedKeys.indexOf(getSelectedKey());
  if (index >= 0 && viewport.clientHeight) {
    const [top, bottom] = [index * ROW_HEIGHT_PX, (index + 1) * ROW_HEIGHT_PX];
    viewport.scrollTop = Math.min(Math.max(viewport.scrollTop, bottom - viewport.clientHeight), top);
  }
  renderRows();
}

export const isListed = (key) => listedKeySet.has(key);

// For a finding that the reviewer has just made, so that selecting it does not lose their position in the list.
export function insertAfterSelection(key) {
  if (key === getSelectedKey() || !isListed(getSelectedKey())) return;
  listedKeys = listedKeys.filter((other) => other !== key);
  listedKeys.splice(listedKeys.indexOf(getSelectedKey()) + 1, 0, key);
  listedKeySet.add(key);
}

// Selects the first row if the list has no selected row. Returns false at either end of the list.
export function moveSelection(step) {
  const selectedIndex = listedKeys.indexOf(getSelectedKey());
  const direction = selectedIndex < 0 ? 1 : step;
  let index = selectedIndex + direction;
  while (listedKeys[index] && !storedFindings.has(listedKeys[index])) index += direction;
  if (listedKeys[index]) selectFinding(listedKeys[index]);
  return Boolean(listedKeys[index]);
}

onEvent("findings-changed", () => {
  if (!listedKeys.length || !isInUse()) {
    const wasEmpty = !listedKeys.length;
    sortList();
    if (wasEmpty) scrollToSelection();
    return;
  }
  if (storedFindings.size !== knownFindingCount) appendNewFindings();
  renderRows();
  scheduleSummary();
});
onEvent("filters-changed", () => {
  viewport.scrollTop = 0;
  sortList();
});
onEvent("selection-changed", scrollToSelection);
onEvent("checked-changed", () => {
  const isEveryChecked = checkedKeys.size > 0 && listMatchingKeys().every((key) => checkedKeys.has(key));
  Object.assign(getElement("check-all"), { checked: isEveryChecked, indeterminate: checkedKeys.size > 0 && !isEveryChecked });
  renderRows();
});
viewport.onscroll = renderRows;
let lastViewportHeight = 0;
new ResizeObserver(() => {
  // On a phone, the list is hidden while a finding is open.
  (lastViewportHeight ? renderRows : scrollToSelection)();
  lastViewportHeight = viewport.clientHeight;
}).observe(viewport);
getElement("check-all").onclick = ({ target }) => setChecked(target.checked ? listMatchingKeys() : listExistingKeys(), target.checked);
getElement("refresh-order").onclick = () => {
  sortList();
  scrollToSelection();
};
