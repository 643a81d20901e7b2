// The bar that acts on all checked findings at once.
import { editFindings, formatSubject, submitAction } from "./actions.js";
import { getElement, onEvent, setSelectOptions, setText } from "./dom.js";
import { formatInteger } from "./quantities.js";
import { checkedKeys, listCheckedFindings, setChecked } from "./selection.js";
import { TYPE_LABELS, formatNumber, getDaemonIndex } from "./state.js";
import { saveDrafts } from "./text-fields.js";
import { showToast } from "./toast.js";

const bar = getElement("bulk-bar");
const controls = Object.fromEntries([...bar.querySelectorAll("[name]")].map((control) => [control.name, control]));

export const clearChecked = () => setChecked(checkedKeys, false);

export function editCheckedFindings(fields) {
  const findings = listCheckedFindings();
  if (!saveDrafts()) return;
  clearChecked();
  editFindings(findings, fields);
  showToast(`Changed ${formatSubject(findings)}. Undo reverts it.`);
}

function mergeCheckedFindings(isDuplicate) {
  if (!saveDrafts()) return;
  const findings = listCheckedFindings();
  const findingIds = findings.map((finding) => finding.id);
  const request = { type: "merge", finding_ids: findingIds, is_duplicate: isDuplicate };
  clearChecked();
  submitAction(getDaemonIndex(findings[0].key), request, `Merge findings ${findings.map(formatNumber).join(", ")}`, { findingIds, selectsResult: true });
}

function renderBar() {
  const findings = listCheckedFindings();
  bar.hidden = !findings.length;
  if (bar.hidden) return;
  setText(getElement("checked-count"), `${formatInteger(findings.length)} ticked`);
  const daemonIndices = new Set(findings.map((finding) => getDaemonIndex(finding.key)));
  controls.merge.disabled = controls.duplicate.disabled = findings.length < 2 || daemonIndices.size > 1;
  const sharedGrades = findings[0].grade_choices.filter((grade) => findings.every((finding) => finding.grade_choices.includes(grade)));
  const edits = [
    ...sharedGrades.map((grade) => [{ grade }, `Grade ${grade}`]),
    [{ grade: null }, "Grade from width"],
    ...Object.entries(TYPE_LABELS).map(([type, label]) => [{ crack_type: type }, `Type ${label.toLowerCase()}`]),
    [{ decision: null }, "No decision"],
  ];
  setSelectOptions(controls.field, [["", "Set…"], ...edits.map(([fields, label]) => [JSON.stringify(fields), label])], "");
}

onEvent("checked-changed", renderBar);
for (const decision of ["accepted", "rejected"]) controls[decision].onclick = () => editCheckedFindings({ decision });
controls.field.onchange = () => editCheckedFindings(JSON.parse(controls.field.value));
controls.merge.onclick = () => mergeCheckedFindings(false);
controls.duplicate.onclick = () => mergeCheckedFindings(true);
controls.cancel.onclick = clearChecked;
