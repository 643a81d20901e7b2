// The report dialog: the details and the logo of the cover, and the downloads.
import { submitAction } from "./actions.js";
import { createButton, createElement, getElement, loadImage, onEvent, onFieldLeft, setSelectOptions, setText, sleepMs } from "./dom.js";
import { listFindings } from "./findings.js";
import { fetchOrThrow, isClientError } from "./http.js";
import { listItems, listUnsentItems } from "./outbox.js";
import { formatCount } from "./quantities.js";
import { daemons, formatCredit, getDaemonIndex, getDecision, getStore, listDaemonIndices } from "./state.js";
import { showToast } from "./toast.js";

const TEXT_FIELDS = ["client", "reference", "structure", "element", "inspector", "company", "inspection_date", "units"];
const DOWNLOAD_LABELS = {
  "report.pdf": "Report, PDF",
  "report.html": "Report, HTML",
  "cracks.csv": "Findings, CSV",
  "summary.csv": "Summary, CSV",
  "cracks.dxf": "Drawing, DXF",
  "cracks.geojson": "Positions, GeoJSON",
  "centrelines.geojson": "Centrelines, GeoJSON",
};
const INVALID_DATE_MESSAGE = "The inspection date was not saved: it needs a day, a month and a year from 1900 to 9999.";
// This is 300 dpi at 85 mm, and keeps the logo small enough for the outbox.
const MAX_LOGO_SIDE_PX = 1000;
const [OUTBOX_POLL_INTERVAL_MS, OBJECT_URL_LIFETIME_MS] = [100, 60000];
const [dialog, form, logoPreview] = ["report-dialog", "report-form", "logo-preview"].map(getElement);
const editedNames = new Set();

const getCurrentStore = () => getStore(form.daemon.value);
const setError = (text) => setText(getElement("report-error"), text);

// Returns the stored details, with those in the outbox applied on top.
function getDetails() {
  const { id, details } = getCurrentStore();
  const items = listItems().filter(({ request, storeId, refusal }) => request.type === "details" && storeId === id && !refusal);
  return Object.assign({ isPending: items.length > 0 }, details, ...items.map((item) => item.request));
}

function saveField(name) {
  const [input, isEdited] = [form.elements[name], editedNames.delete(name)];
  // A partial date in an empty field fires no input event.
  if (input === form.inspection_date && (isEdited ? !input.validity.valid : input.validity.badInput)) {
    return dialog.open ? setError(INVALID_DATE_MESSAGE) : showToast(INVALID_DATE_MESSAGE, true);
  }
  if (!isEdited) return;
  const value = input.value.trim() || null;
  if (value !== getDetails()[name]) submitAction(form.daemon.value, { type: "details", [name]: value }, `Set the report's ${name.replace("_", " ")} to “${value ?? ""}”`);
}

const saveFields = () => TEXT_FIELDS.forEach(saveField);

function readDataUrl(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  return new Promise((resolve) => (reader.onloadend = () => resolve(reader.result)));
}

async function saveLogo(file) {
  const image = await loadImage(await readDataUrl(file)).catch(() => null);
  if (!image?.width) return setError(`“${file.name}” is not an image that this browser can read.`);
  const scale = Math.min(MAX_LOGO_SIDE_PX / Math.max(image.width, image.height), file.type === "image/svg+xml" ? Infinity : 1);
  const canvas = createElement("canvas", { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(image, 0, 0, canvas.width, canvas.height);
  const logo = canvas.toDataURL(file.type === "image/jpeg" ? file.type : "image/png").split(",")[1];
  setError("");
  submitAction(form.daemon.value, { type: "details", logo }, "Set the report's logo");
}

async function renderLogo({ logo, logo_sha256: sha256 }) {
  const version = logo === undefined ? sha256 : logo;
  logoPreview.hidden = form.elements["remove-logo"].hidden = !version;
  if (!version || logoPreview.version === version) return;
  logoPreview.version = version;
  const fetchLogo = async () => (await readDataUrl(await (await fetchOrThrow(`daemons/${form.daemon.value}/exports/logo`)).blob())).split(",")[1];
  const base64 = logo ?? (await fetchLogo().catch(() => (logoPreview.version = null)));
  if (logoPreview.version === version) logoPreview.src = `data:image/png;base64,${base64}`;
}

function renderDialog() {
  if (!dialog.open) return;
  const daemonIndices = listDaemonIndices();
  getElement("report-daemon").hidden = daemonIndices.length < 2;
  setSelectOptions(form.daemon, daemonIndices.map((index) => [index, daemons.get(index).name]), form.daemon.value || daemonIndices[0]);
  if (!getCurrentStore()) return;
  const details = getDetails();
  for (const name of TEXT_FIELDS) {
    const input = form.elements[name];
    if (!editedNames.has(name) && input.value !== (details[name] ?? "")) input.value = details[name] ?? "";
    input.title = details.authors[name] ? `Set by ${formatCredit(details.authors[name])}` : "";
  }
  const lastAuthor = Object.values(details.authors).sort((a, b) => new Date(b.time) - new Date(a.time))[0];
  const credit = details.isPending ? "Pending…" : lastAuthor ? `Saved. Last changed by ${formatCredit(lastAuthor)}.` : "These details go on the cover.";
  setText(getElement("report-credit"), `${credit} An empty field takes the config's value.`);
  const undecidedCount = listFindings().filter((finding) => getDaemonIndex(finding.key) === form.daemon.value && getDecision(finding) === "unreviewed").length;
  setText(getElement("report-progress"), undecidedCount ? `${formatCount(undecidedCount, "finding")} not decided yet` : "");
  renderLogo(details);
}

async function downloadFile(name, button) {
  const [daemonIndex, storeId] = [form.daemon.value, getCurrentStore().id];
  setError("");
  saveFields();
  if (getElement("report-error").textContent) return;
  Object.assign(button, { disabled: true, textContent: "Preparing…" });
  try {
    // The file must include every change that the page shows.
    for (let item; (item = listUnsentItems().find((unsent) => unsent.storeId === storeId)); ) {
      if (item.failure) throw new Error("some changes are still pending");
      if (!item.request.reviewer && !getElement("reviewer-dialog").open) throw new Error("some changes need your name; close this dialog and choose “Your name”");
      await sleepMs(OUTBOX_POLL_INTERVAL_MS);
    }
    const href = URL.createObjectURL(await (await fetchOrThrow(`daemons/${daemonIndex}/exports/${name}`)).blob());
    createElement("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
  } catch (error) {
    setError(`${name} was not made: ${isClientError(error) || error.constructor === Error ? error.message : "there is no connection"}.`);
  }
  Object.assign(button, { disabled: false, textContent: DOWNLOAD_LABELS[name] });
}

for (const name of TEXT_FIELDS) {
  const input = form.elements[name];
  input.oninput = () => editedNames.add(name);
  onFieldLeft(input, () => saveField(name));
  input.onkeydown = (event) => {
    if (event.key === "Enter") saveField(name);
    if (event.key === "Enter" || (event.key === "Escape" && editedNames.delete(name))) event.preventDefault();
    renderDialog();
  };
}
form.units.onchange = () => {
  editedNames.add("units");
  saveField("units");
};
form.logo.onchange = async () => {
  if (form.logo.files[0]) await saveLogo(form.logo.files[0]);
  form.logo.value = "";
};
form.elements["remove-logo"].onclick = () => submitAction(form.daemon.value, { type: "details", logo: null }, "Remove the report's logo");
form.elements.close.onclick = () => dialog.close();
form.daemon.onfocus = saveFields;
form.daemon.onchange = renderDialog;
dialog.onclose = saveFields;
addEventListener("pagehide", saveFields);
getElement("downloads").append(
  ...Object.entries(DOWNLOAD_LABELS).map(([name, label], index) =>
    createButton(label, ({ target }) => downloadFile(name, target), { value: name, className: index ? "" : "primary" }),
  ),
);
getElement("open-report").onclick = () => {
  if (!listDaemonIndices().length) return;
  dialog.showModal();
  renderDialog();
};
onEvent("action-stored", ({ request, reply, storeId }) => {
  if (request.type === "details" && getCurrentStore()?.id === storeId) getCurrentStore().details = reply.details;
});
onEvent("action-refused", ({ request, refusal }) => request.type === "details" && setError(`Not saved: ${refusal}.`));
onEvent("findings-changed", renderDialog);
