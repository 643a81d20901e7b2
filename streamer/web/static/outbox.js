// The actions that the server has not stored yet. They are kept in localStorage, one key each so that tabs cannot
// overwrite each other, and are sent in order until they succeed. The server ignores a repeated request_id.
import { emitEvent, sleepMs } from "./dom.js";
import { isClientError, postJson } from "./http.js";
import { findDaemonIndex, getStore } from "./state.js";

const STORAGE_PREFIX = "outbox/";
const REQUEST_TIMEOUT_MS = 40000;
const RETRY_DELAY_MS = 1000;
// Each item is {request, storeId, daemonIndex, findingIds, description, query, createdMs}. It gains `reply` once it is
// stored, `refusal` if the server rejects it, and `failure` while it is being retried.
const itemsById = new Map();
let isSending = false;
let hasUnpersistedItems = false;

export const listItems = () => [...itemsById.values()].sort((a, b) => a.createdMs - b.createdMs);
export const listUnsentItems = () => listItems().filter((item) => !item.reply && !item.refusal);

function persistItem(item) {
  try {
    localStorage.setItem(STORAGE_PREFIX + item.request.request_id, JSON.stringify(item));
  } catch {
    hasUnpersistedItems = true; // The storage is full, so closing the page needs a confirmation.
  }
}

export function removeItem(item) {
  itemsById.delete(item.request.request_id);
  localStorage.removeItem(STORAGE_PREFIX + item.request.request_id);
  emitEvent("outbox-changed");
}

export function addItem(fields) {
  // crypto.randomUUID is not available over plain HTTP.
  const requestId = [...crypto.getRandomValues(new Uint32Array(4))].map((word) => word.toString(16).padStart(8, "0")).join("");
  const createdMs = Math.max(Date.now(), (listItems().at(-1)?.createdMs ?? 0) + 1);
  const item = { ...fields, request: { ...fields.request, request_id: requestId }, createdMs };
  itemsById.set(requestId, item);
  persistItem(item);
  emitEvent("outbox-changed");
  sendItems();
  return item;
}

// Actions that were made before the reviewer gave a name wait for it.
export function assignReviewer(reviewer) {
  for (const item of listItems().filter(({ request }) => !request.reviewer)) {
    item.request.reviewer = reviewer;
    persistItem(item);
  }
  emitEvent("outbox-changed");
  sendItems();
}

async function sendItem(item) {
  const url = `daemons/${findDaemonIndex(item.storeId, item.daemonIndex)}/actions?store_id=${item.storeId}${item.query ?? ""}`;
  try {
    item.reply = await postJson(url, item.request, AbortSignal.timeout(REQUEST_TIMEOUT_MS));
    localStorage.removeItem(STORAGE_PREFIX + item.request.request_id);
    emitEvent("action-stored", item);
    removeAppliedItems();
  } catch (error) {
    if (isClientError(error)) {
      item.refusal = error.message;
      persistItem(item);
      emitEvent("action-refused", item);
    } else {
      item.failure = error.status === 503 ? error.message : "no connection";
    }
  }
  emitEvent("outbox-changed");
}

export async function sendItems() {
  if (isSending) return;
  isSending = true;
  const blockedStoreIds = new Set();
  for (;;) {
    const sendableItems = listUnsentItems().filter((item) => item.request.reviewer && findDaemonIndex(item.storeId, item.daemonIndex));
    if (!sendableItems.length) break;
    const item = sendableItems.find(({ storeId }) => !blockedStoreIds.has(storeId));
    if (item) {
      await sendItem(item);
      if (!item.reply && !item.refusal) blockedStoreIds.add(item.storeId);
    } else {
      await sleepMs(RETRY_DELAY_MS);
      blockedStoreIds.clear();
    }
  }
  isSending = false;
}

// A stored item stays until the view state includes it, so that the old value does not appear in between.
export function removeAppliedItems() {
  for (const item of listItems()) {
    const reviewSeq = getStore(findDaemonIndex(item.storeId, item.daemonIndex))?.review_seq;
    if (item.reply && !(reviewSeq < item.reply.last_seq)) {
      removeItem(item);
      emitEvent("action-applied", item);
    }
  }
}

function loadItem(storageKey) {
  const [requestId, text] = [storageKey.slice(STORAGE_PREFIX.length), localStorage.getItem(storageKey)];
  if (itemsById.get(requestId)?.reply) return;
  if (text) itemsById.set(requestId, JSON.parse(text));
  else itemsById.delete(requestId);
}

Object.keys(localStorage).filter((key) => key.startsWith(STORAGE_PREFIX)).forEach(loadItem);
addEventListener("storage", ({ key }) => {
  if (!key?.startsWith(STORAGE_PREFIX)) return;
  loadItem(key);
  emitEvent("outbox-changed");
  // The other tab sends its own items, unless it is closed first.
  setTimeout(sendItems, RETRY_DELAY_MS);
});
addEventListener("beforeunload", (event) => {
  if (hasUnpersistedItems && listUnsentItems().length) event.preventDefault();
});
