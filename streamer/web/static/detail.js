// The panel of the selected finding: its measured and entered values, who entered them, and the review controls.
import { editFindings, getReviewer, submitAction } from "./actions.js";
import { createButton, createElement, getElement, onEvent, renderIfChanged, setText } from "./dom.js";
import { moveSelection } from "./list.js";
import { formatEnteredWidthMm } from "./quantities.js";
import { getSelectedFinding, getSelectedKey, selectFinding, setChecked } from "./selection.js";
import { TYPE_LABELS, formatCredit, formatNumber, formatType, getCrackType, getDaemonIndex, getDecision } from "./state.js";
import { renderTextFields, saveDrafts, startEditingNote } from "./text-fields.js";
import { showToast } from "./toast.js";

const DECISION_LABELS = { accepted: "Accepted", rejected: "Rejected", unreviewed: "Cleared" };
const SHAPE_LABELS = { merge: "Merged with", split: "Split from", draw: "Drawn" };
const form = getElement("review");

const describeAuthor = (verb, author) => (!author ? "" : author.isPending ? `${verb}: pending…` : `${verb} by ${formatCredit(author)}`);

// Returns false if nothing was submitted.
function editSelectedFinding(fields) {
  if (!getSelectedFinding() || !saveDrafts()) return false;
  editFindings([getSelectedFinding()], fields);
  return true;
}

// A decision is set and never toggled, so that two reviewers who agree cannot cancel each other.
export function decideSelectedFinding(decision) {
  if (editSelectedFinding({ decision }) && !moveSelection(1)) showToast("That was the last finding in the list.");
}

export const setSelectedType = (type) => editSelectedFinding({ crack_type: type === getSelectedFinding()?.detected_type ? null : type });

function renderChoices(container, choices, selectedValue, onChoose) {
  renderIfChanged(container, choices, () => choices.map(([value, label]) => createButton(label, () => onChoose(value || null), { value })));
  for (const button of container.children) button.ariaPressed = button.value === (selectedValue ?? "");
}

function createNote(note) {
  const isOwn = note.reviewer === getReviewer() && !note.isPending;
  const credit = createElement(
    "p",
    { className: "row credit" },
    createElement("span", {}, note.isPending ? "Pending…" : formatCredit(note)),
    isOwn && createButton("Edit", () => startEditingNote(note), { className: "link" }),
    isOwn && createButton("Delete", () => editSelectedFinding({ remove_note_id: note.id }), { className: "link" }),
  );
  return createElement("li", {}, createElement("p", {}, note.text), credit);
}

function renderDetail() {
  const finding = getSelectedFinding();
  form.hidden = !finding;
  getElement("detail-placeholder").hidden = Boolean(finding);
  document.body.classList.toggle("has-selection", Boolean(finding));
  if (!finding) return;
  const { review = {}, authors = {}, notes = [], shape_changes: shapeChanges = [] } = finding;
  const enteredGrade = `${finding.entered_grade ?? ""}${finding.grade_source === "gauge" ? ", by gauge" : ""}`;
  const texts = {
    "detail-title": `Finding ${formatNumber(finding)}`,
    "detail-grade": finding.grade,
    "measured-width": finding.measured_width,
    "measured-length": finding.measured_length,
    "measured-grade": finding.measured_grade,
    "measured-type": formatType(finding.detected_type),
    "entered-width": review.gauge_mm ? `${formatEnteredWidthMm(review.gauge_mm)}${finding.is_gauge_partial ? ", on one part" : ""}` : "",
    "entered-grade": authors.grade?.isPending ? (review.grade ?? "") : enteredGrade,
    "entered-type": review.crack_type ? formatType(review.crack_type) : "",
    "decision-credit": describeAuthor(DECISION_LABELS[getDecision(finding)], authors.decision) || "Not decided yet",
  };
  for (const field of ["gauge_mm", "grade", "crack_type"]) texts[`${field}-credit`] = describeAuthor(review[field] ? "Set" : "Cleared", authors[field]);
  for (const [id, text] of Object.entries(texts)) setText(getElement(id), text);
  getElement("detail-grade").className = `grade ${finding.severity_level}`;
  for (const decision of ["accepted", "rejected"]) form[decision].ariaPressed = review.decision === decision;
  form.undecided.hidden = !review.decision;
  form.split.disabled = !finding.surfaces.length;
  form.separate.hidden = !shapeChanges.some(({ action }) => action === "merge");
  const gradeChoices = [["", "From width"], ...finding.grade_choices.map((grade) => [grade, grade])];
  renderChoices(getElement("grade-buttons"), gradeChoices, review.grade, (grade) => editSelectedFinding({ grade }));
  renderChoices(getElement("type-buttons"), Object.entries(TYPE_LABELS), getCrackType(finding), setSelectedType);
  renderIfChanged(getElement("notes"), [notes, getReviewer()], () => notes.map(createNote));
  renderIfChanged(getElement("shape-changes"), shapeChanges, () =>
    shapeChanges.map(({ action, numbers, author }) => createElement("li", {}, describeAuthor(`${SHAPE_LABELS[action]} ${numbers.join(", ")}`.trim(), author))),
  );
  renderTextFields();
}

export function renderDetailFields(fields) {
  renderIfChanged(getElement("detail-fields"), fields, () => fields.flatMap(([label, text]) => [createElement("dt", {}, label), createElement("dd", {}, text)]));
}

for (const name of ["findings-changed", "selection-changed"]) onEvent(name, renderDetail);
form.accepted.onclick = () => decideSelectedFinding("accepted");
form.rejected.onclick = () => decideSelectedFinding("rejected");
form.undecided.onclick = () => editSelectedFinding({ decision: null });
form.previous.onclick = () => moveSelection(-1);
form.next.onclick = getElement("start-review").onclick = () => moveSelection(1);
form.merge.onclick = () => {
  setChecked([getSelectedKey()], true);
  showToast("Click the other cracks on the image, or tick them in the list. Then choose Merge below.");
};
form.separate.onclick = () => {
  if (!saveDrafts()) return;
  const finding = getSelectedFinding();
  submitAction(getDaemonIndex(finding.key), { type: "split", finding_id: finding.id }, `Separate finding ${formatNumber(finding)}`, { findingIds: [finding.id] });
};
getElement("close-detail").onclick = () => selectFinding(null);
