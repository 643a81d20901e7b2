// A reviewer's actions, with undo and redo. Each goes to the outbox under the reviewer's name.
import { getElement, onEvent, setText } from "./dom.js";
import { getFinding } from "./findings.js";
import { insertAfterSelection } from "./list.js";
import { addItem, assignReviewer, listUnsentItems, removeItem } from "./outbox.js";
import { formatCount, formatEnteredWidthMm } from "./quantities.js";
import { getSelectedKey, selectFinding } from "./selection.js";
import { findDaemonIndex, formatNumber, formatType, getDaemonIndex, getStore, listDaemonIndices } from "./state.js";
import { showToast } from "./toast.js";

const reviewerDialog = getElement("reviewer-dialog");
const reviewerInput = reviewerDialog.querySelector("input");
// This page's actions, so that an undo selects its finding at once. The server keeps the whole history.
let [undoStack, redoStack] = [[], []];
// For an action that selects its result, the selection at the time of that action.
const selectionsByRequestId = new Map();
let reviewer = localStorage.getItem("reviewer")?.trim() ?? "";

export const getReviewer = () => reviewer;

function askForReviewer() {
  reviewerInput.value = reviewer;
  if (!reviewerDialog.open) reviewerDialog.showModal();
}

export function submitAction(daemonIndex, request, description, { findingIds = [], query, selectsResult = false } = {}) {
  const item = addItem({ request: { ...request, reviewer }, storeId: getStore(daemonIndex).id, daemonIndex, findingIds, description, query });
  if (!["undo", "redo", "details"].includes(request.type)) {
    undoStack.push(item);
    redoStack = [];
  }
  if (selectsResult) selectionsByRequestId.set(item.request.request_id, getSelectedKey());
  if (!reviewer) askForReviewer();
  return item;
}

export const formatSubject = (findings) => (findings.length === 1 ? `finding ${formatNumber(findings[0])}` : formatCount(findings.length, "finding"));

function describeEdit({ decision, crack_type: type, gauge_mm: gaugeMm, grade, add_note: note, remove_note_id: noteId }) {
  if (decision !== undefined) return { accepted: "Accept", rejected: "Reject" }[decision] ?? "Clear the decision of";
  if (type !== undefined) return type ? `Set type ${formatType(type)} on` : "Clear the type of";
  if (gaugeMm !== undefined) return gaugeMm ? `Set gauge reading ${formatEnteredWidthMm(gaugeMm)} on` : "Clear the gauge reading of";
  if (grade !== undefined) return grade ? `Set grade ${grade} on` : "Clear the grade of";
  return note ? `Add note “${note}” to` : noteId && "Delete a note of";
}

// `fields` has one field of an `edit` request.
export function editFindings(findings, fields) {
  for (const [daemonIndex, group] of Map.groupBy(findings, (finding) => getDaemonIndex(finding.key))) {
    const findingIds = group.map((finding) => finding.id);
    submitAction(daemonIndex, { type: "edit", finding_ids: findingIds, ...fields }, `${describeEdit(fields)} ${formatSubject(group)}`, { findingIds });
  }
}

function replayAction(type, sourceStack, targetStack) {
  const item = sourceStack.pop();
  const daemonIndex = item ? findDaemonIndex(item.storeId, item.daemonIndex) : getDaemonIndex(getSelectedKey() ?? "") || listDaemonIndices()[0];
  if (!getStore(daemonIndex)) return;
  const label = type === "undo" ? "Undo" : "Redo";
  targetStack.push(item); // An action that only the server's history has is undefined in both stacks.
  if (!item) return void submitAction(daemonIndex, { type }, label, { selectsResult: true });
  const isSingleEdit = item.request.type === "edit" && item.findingIds.length === 1;
  if (isSingleEdit) selectFinding(`${daemonIndex}/${item.findingIds[0]}`);
  const request = type === "undo" ? { type, expected_request_id: item.request.request_id } : { type };
  const description = `${label}: ${item.description}`;
  submitAction(daemonIndex, request, description, { findingIds: item.findingIds, selectsResult: item.request.type !== "edit" });
  showToast(description);
}

export const undoAction = () => replayAction("undo", undoStack, redoStack);
export const redoAction = () => replayAction("redo", redoStack, undoStack);

onEvent("action-applied", ({ request, reply, storeId, daemonIndex, description }) => {
  const key = `${findDaemonIndex(storeId, daemonIndex)}/${reply.finding_ids[0]}`;
  // The selection is unchanged if the reviewer has changed it since.
  if (selectionsByRequestId.get(request.request_id) === getSelectedKey() && getFinding(key)) {
    if (["split", "draw"].includes(request.type)) insertAfterSelection(key);
    selectFinding(key, { keepsView: !["undo", "redo"].includes(request.type) });
  }
  selectionsByRequestId.delete(request.request_id);
  const subject = formatSubject(reply.finding_ids.map((id) => getFinding(key.replace(/\/.*/, `/${id}`))).filter(Boolean));
  if (reply.skipped_count) {
    showToast(`${description}: ${formatCount(reply.skipped_count, "finding")} left unchanged, because of a later change or removal.`, true);
  } else if (["Undo", "Redo"].includes(description)) {
    showToast(`${description}: your ${reply.action}${reply.finding_ids.length ? ` of ${subject}` : ""}`);
  } else if (["merge", "split", "draw"].includes(request.type) && getFinding(key)) {
    showToast(`${{ merge: "Merged into", split: request.points ? "Split off" : "Separated", draw: "Measured as" }[request.type]} finding ${formatNumber(getFinding(key))}`);
  }
});

onEvent("action-refused", (item) => {
  const { type, request_id: requestId } = item.request;
  [undoStack, redoStack] = [undoStack, redoStack].map((stack) => stack.filter((other) => other !== item));
  const isReplay = ["undo", "redo"].includes(type);
  showToast(`${isReplay ? item.description : "Not saved"}: ${item.refusal}`, true);
  // These hold no input, so nothing is lost. The page's history no longer matches the server's.
  if (isReplay) [undoStack, redoStack] = [[], []];
  if (isReplay) removeItem(item);
  listUnsentItems().filter(({ request }) => request.expected_request_id === requestId).forEach(removeItem);
});

function renderReviewer() {
  setText(getElement("reviewer"), reviewer || "Your name");
}

reviewerDialog.firstElementChild.onsubmit = () => {
  if (reviewer && reviewer !== reviewerInput.value.trim()) [undoStack, redoStack] = [[], []];
  reviewer = reviewerInput.value.trim();
  localStorage.setItem("reviewer", reviewer);
  renderReviewer();
  assignReviewer(reviewer);
};
getElement("reviewer").onclick = askForReviewer;
renderReviewer();
if (listUnsentItems().some(({ request }) => !request.reviewer)) askForReviewer();
