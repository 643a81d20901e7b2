// The selected finding, and the findings that are checked for an action on many.
import { emitEvent } from "./dom.js";
import { getFinding } from "./findings.js";
import { getParameter, setParameter } from "./location.js";

export const checkedKeys = new Set();
let selectedKey = getParameter("finding") || null;
const selectionGuards = [];

export const getSelectedKey = () => selectedKey;
export const getSelectedFinding = () => getFinding(selectedKey);
export const listCheckedFindings = () => [...checkedKeys].map(getFinding).filter(Boolean);

// `callback` is called before the selection changes, and returns false if that would lose the reviewer's input.
export const addSelectionGuard = (callback) => selectionGuards.push(callback);

// A null `key` clears the selection. With `keepsView`, the viewer does not move to the finding.
export function selectFinding(key, { keepsView = false } = {}) {
  if (key !== selectedKey && !selectionGuards.every((canLeave) => canLeave())) return;
  selectedKey = key;
  setParameter("finding", key);
  emitEvent("selection-changed", { keepsView });
}

export function setChecked(keys, isChecked) {
  for (const key of [...keys]) checkedKeys[isChecked ? "add" : "delete"](key);
  emitEvent("checked-changed");
}
