// The gauge and note fields. Their text is saved on Enter, on leaving the field or the finding, and on closing the page.
// Until then it is a draft in sessionStorage, which survives a crash of the tab.
import { editFindings } from "./actions.js";
import { getElement, onFieldLeft, setText } from "./dom.js";
import { getFinding } from "./findings.js";
import { formatEnteredWidthMm, parseLengthMm } from "./quantities.js";
import { getSelectedFinding, getSelectedKey, addSelectionGuard } from "./selection.js";
import { getDaemonIndex, getStore } from "./state.js";

const MAX_GAUGE_MM = 1000;
const MAX_NOTE_LENGTH = 4000;
const form = getElement("review");
const inputs = [form.gauge, form.note];
// By input name: {finding, text, noteId}. `noteId` is the note that the text replaces.
const drafts = JSON.parse(sessionStorage.getItem("drafts") ?? "{}");

function setDraft(input, draft) {
  if (draft) drafts[input.name] = draft;
  else delete drafts[input.name];
  sessionStorage.setItem("drafts", JSON.stringify(drafts));
  setError(input, "");
}

function setError(input, message) {
  input.ariaInvalid = Boolean(message);
  setText(getElement(`${input.name}-error`), message && `${message} Press Escape to cancel.`);
}

function reportsInInches(finding) {
  const store = getStore(getDaemonIndex(finding.key));
  return [store?.units, store?.details.units].includes("in"); // `units` follows a change of the details a little later.
}

// Returns the fields of the edit, null if nothing has changed, or an error message.
function parseDraft(input, { finding, text, noteId }) {
  if (input === form.note) {
    const note = text.trim();
    if ([...note].length > MAX_NOTE_LENGTH) return `A note can have at most ${MAX_NOTE_LENGTH} characters.`;
    if (noteId) return { remove_note_id: noteId, add_note: note || null };
    return note ? { add_note: note } : null;
  }
  const gaugeMm = parseLengthMm(text, "mm");
  if (Number.isNaN(gaugeMm)) return `“${text.trim()}” is not a width. Enter one such as 0.4, 0,4 mm or 1/64 in.`;
  if (gaugeMm && reportsInInches(finding) && /[\d.,]$/.test(text.trim())) return `The report is in inches, so add the unit: ${text.trim()} in or ${text.trim()} mm.`;
  if (gaugeMm === 0 || gaugeMm > MAX_GAUGE_MM) return `A gauge reading must be above 0 and at most ${MAX_GAUGE_MM} mm.`;
  const { review, is_gauge_partial: isPartial } = getFinding(finding.key) ?? {};
  return gaugeMm === (review?.gauge_mm ?? null) && !isPartial ? null : { gauge_mm: gaugeMm };
}

// Returns false if the draft is invalid.
function saveDraft(input) {
  const draft = drafts[input.name];
  const result = draft && parseDraft(input, draft);
  if (typeof result === "string") {
    setError(input, result);
    return false;
  }
  setDraft(input, null);
  if (result) editFindings([draft.finding], result);
  renderTextFields();
  return true;
}

// Returns false, and focuses the field, if a draft is invalid.
export function saveDrafts() {
  const [invalidInput] = inputs.filter((input) => !saveDraft(input));
  invalidInput?.focus();
  return !invalidInput || form.hidden;
}

export function renderTextFields() {
  const gaugeMm = getSelectedFinding()?.review?.gauge_mm;
  const values = { gauge: gaugeMm ? formatEnteredWidthMm(gaugeMm) : "", note: "" };
  for (const input of inputs) {
    const value = drafts[input.name]?.text ?? values[input.name];
    if (input.value !== value) input.value = value;
  }
  setText(getElement("gauge-unit"), getSelectedFinding() && reportsInInches(getSelectedFinding()) ? "with its unit" : "mm");
  setText(getElement("note-label"), drafts.note?.noteId ? "Change your note" : "Add a note");
}

function getDraftFinding() {
  const { key, id, number } = getSelectedFinding();
  return { key, id, number };
}

export function focusField(name) {
  if (!getSelectedFinding()) return;
  form[name].focus();
  form[name].select();
}

export function startEditingNote({ id, text }) {
  if (!saveDrafts()) return;
  setDraft(form.note, { finding: getDraftFinding(), text, noteId: id });
  renderTextFields();
  form.note.focus();
}

for (const input of inputs) {
  input.oninput = () => setDraft(input, { ...(drafts[input.name] ?? { finding: getDraftFinding() }), text: input.value });
  onFieldLeft(input, () => saveDraft(input));
  input.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key) || (event.shiftKey && input === form.note)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Escape") setDraft(input, null);
    if (saveDraft(input)) input.blur();
  };
}
form.onsubmit = (event) => event.preventDefault();
addSelectionGuard(() => {
  if (!saveDrafts()) return false;
  // An invalid draft of a finding that no longer exists cannot be corrected.
  for (const input of inputs) if (drafts[input.name]?.finding.key === getSelectedKey()) setDraft(input, null);
  if (inputs.includes(document.activeElement)) document.activeElement.blur();
  return true;
});
addEventListener("pagehide", () => inputs.forEach(saveDraft));
