// The filter form, and the totals by grade, which also act as filters.
import { createButton, createElement, emitEvent, getElement, renderIfChanged, setSelectOptions, setText } from "./dom.js";
import { listFindings } from "./findings.js";
import { getParameter, setParameter } from "./location.js";
import { formatInteger, formatLengthMm, getUnits, parseLengthMm, parseScore } from "./quantities.js";
import { TYPE_LABELS, getCrackType, getDecision, storedFindings } from "./state.js";

const LEVEL_ORDER = ["worst", "middle", "undetermined", "mildest", "ungraded"];
const SORT_KEYS = {
  "": (finding) => finding.severity_key,
  number: (finding) => [-(finding.number || Number.MAX_SAFE_INTEGER)],
  length: (finding) => [finding.length_mm ?? 0, finding.length_px],
  time: (finding) => finding.time_key,
  score: (finding) => [-finding.score],
};
const form = getElement("filters");
const inputs = [...form.elements].filter((input) => input.name);
const filterInputs = inputs.filter((input) => input.name !== "order");
const collator = new Intl.Collator("en", { numeric: true });

const getGradeName = ({ state }) => (state === "undetermined" ? "Undetermined" : (state ?? "Not graded"));
// Sizes are filtered in pixels only if no finding has a scale.
const getSizeUnit = () => (!storedFindings.size || storedFindings.values().some((finding) => finding.length_mm !== null) ? "mm" : "px");

function parseBound(input) {
  if (input.name.endsWith("score")) return parseScore(input.value);
  return getSizeUnit() === "mm" ? parseLengthMm(input.value) : parseLengthMm(input.value.replace(/[a-z].*/i, (unit) => (unit.trim() === "px" ? "" : "?")), "mm");
}

// Returns a predicate on findings. An invalid bound is ignored, and is marked in the form.
export function buildFilter() {
  const [{ decision, type, grade, surface, file, text }, unit] = [Object.fromEntries(new FormData(form)), getSizeUnit()];
  const query = text.trim().normalize().toLowerCase();
  const number = /^#?\d+$/.test(query) ? Number(query.replace("#", "")) : null;
  // Digits also occur in ids and file names, so a finding's number takes precedence.
  const isNumberQuery = query[0] !== "0" && storedFindings.values().some((finding) => finding.number === number);
  const matchesText = ({ id, sources, notes = [] }) =>
    id.startsWith(query) || [...sources, ...notes.map((note) => note.text)].some((value) => value.normalize().toLowerCase().includes(query));
  const conditions = [
    decision && ((finding) => getDecision(finding) === decision),
    type && ((finding) => getCrackType(finding) === type),
    grade && ((finding) => getGradeName(finding) === grade),
    surface && ((finding) => finding.surfaces.includes(surface)),
    file && ((finding) => finding.sources.includes(file)),
    query && (isNumberQuery ? (finding) => finding.number === number : matchesText),
  ];
  for (const [name, field] of Object.entries({ width: `width_${unit}`, length: `length_${unit}`, score: "score" })) {
    const [min, max] = [parseBound(form[`min_${name}`]), parseBound(form[`max_${name}`])];
    if (Number.isFinite(min)) conditions.push((finding) => finding[field] !== null && finding[field] >= min);
    if (Number.isFinite(max)) conditions.push((finding) => finding[field] !== null && finding[field] <= max);
  }
  const activeConditions = conditions.filter(Boolean);
  return (finding) => activeConditions.every((condition) => condition(finding));
}

// Returns a comparator of findings: descending by the chosen sort key, and then ascending by number.
export function buildComparator() {
  const getSortKey = SORT_KEYS[form.order.value] ?? SORT_KEYS[""];
  return (a, b) => {
    const keyA = getSortKey(a);
    const keyB = getSortKey(b);
    for (let index = 0; index < keyA.length; index++) if (keyA[index] !== keyB[index]) return keyB[index] - keyA[index];
    return a.number - b.number || (a.key < b.key ? -1 : 1);
  };
}

function renderTotals(findings) {
  const groups = Map.groupBy(findings.filter((finding) => getDecision(finding) !== "rejected"), getGradeName);
  const totals = [...groups].map(([name, group]) => {
    const lengthMm = group.reduce((sum, finding) => sum + (finding.length_mm ?? 0), 0);
    const text = `${formatInteger(group.length)}${lengthMm ? ` · ${formatLengthMm(lengthMm)}` : ""}`;
    return { name, text, level: group[0].severity_level, rank: group[0].grade_choices.indexOf(name), isPressed: form.grade.value === name };
  });
  totals.sort((a, b) => LEVEL_ORDER.indexOf(a.level) - LEVEL_ORDER.indexOf(b.level) || b.rank - a.rank);
  renderIfChanged(getElement("totals"), totals, () =>
    totals.map(({ name, text, level, isPressed }) => {
      const toggleGrade = () => {
        form.grade.value = isPressed ? "" : name;
        handleChange();
      };
      const button = createButton(createElement("b", {}, name), toggleGrade, { className: level, ariaPressed: isPressed });
      button.append(createElement("span", {}, text));
      return button;
    }),
  );
}

export function renderFilters() {
  const findings = listFindings();
  const listOptions = (values) => [["", "Any"], ...[...new Set(values)].sort(collator.compare).map((value) => [value, value])];
  setSelectOptions(form.grade, listOptions(findings.map(getGradeName)));
  if (!getElement("more-filters").hidden) {
    setSelectOptions(form.surface, listOptions(findings.flatMap((finding) => finding.surfaces)));
    setSelectOptions(form.file, listOptions(findings.flatMap((finding) => finding.sources)));
  }
  for (const label of form.querySelectorAll(".size-unit")) setText(label, getSizeUnit() === "mm" ? getUnits() : "px");
  const boundInputs = inputs.filter((input) => /^m(in|ax)_/.test(input.name));
  for (const input of boundInputs) input.ariaInvalid = Number.isNaN(parseBound(input));
  const invalidInput = boundInputs.find((input) => input.ariaInvalid === "true");
  setText(getElement("filter-error"), invalidInput ? `“${invalidInput.value}” is not a valid number, so it is ignored.` : "");
  const activeCount = filterInputs.filter((input) => input.value && input.name !== "text").length;
  setText(getElement("toggle-filters"), activeCount ? `Filters (${activeCount})` : "Filters");
  getElement("toggle-filters").classList.toggle("active", activeCount > 0);
  const reviewedCount = findings.filter((finding) => getDecision(finding) !== "unreviewed").length;
  setText(getElement("progress"), findings.length ? `${formatInteger(reviewedCount)} decided` : "");
  renderTotals(findings);
}

function handleChange() {
  // A text field also fires a change event when it loses the focus, which must not sort the list again.
  if (inputs.every((input) => getParameter(input.name) === input.value)) return;
  for (const input of inputs) setParameter(input.name, input.value);
  renderFilters();
  emitEvent("filters-changed");
}

setSelectOptions(form.type, [["", "Any"], ...Object.entries(TYPE_LABELS)]);
for (const input of inputs) {
  if (input.options && !input.length) setSelectOptions(input, [["", "Any"]], getParameter(input.name));
  input.value = getParameter(input.name);
}
form.onsubmit = (event) => event.preventDefault();
form.oninput = form.onchange = handleChange;
getElement("clear-filters").onclick = () => {
  for (const input of filterInputs) input.value = "";
  handleChange();
};
getElement("toggle-filters").onclick = ({ target }) => {
  target.ariaExpanded = getElement("more-filters").hidden;
  getElement("more-filters").hidden = !getElement("more-filters").hidden;
  renderFilters();
};
