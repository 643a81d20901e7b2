// One tile for each source, with its preview, its state and advice for the pilot.
import { createElement, emitEvent, getElement, loadImage, persistInput, setText } from "./dom.js";
import { formatEnteredWidthMm, formatLengthMm, getUnits, parseLengthMm } from "./quantities.js";
import { getDaemonIndex, storedFindings } from "./state.js";

const MAX_PREVIEW_AGE_S = 1.5;
const STATUS_TIMEOUT_MS = 3000;
// The scale itself is known only to this fraction.
const WIDTH_TOLERANCE = 0.02;
const ADVICE_DURATION_MS = 1500;
const RENDER_INTERVAL_MS = 400;
// Browsers hold the user's saved value under this key, so renaming it would discard that value.
const TARGET_WIDTH_STORAGE_KEY = "wanted-mm";
const ADVICE_BY_PROBLEM = {
  blur: "Blurred: fly slower, or refocus.",
  dark: "Too dark: add light or exposure.",
  overexposed: "Overexposed: lower the exposure.",
  damaged: "Video is being lost: fly this part again.",
};
const FINAL_STATES = ["ended", "failed"];
const LABEL_FONT_PX = 15;
const tiles = new Map();

function getOrCreateTile(key) {
  if (!tiles.has(key)) {
    const elements = {
      name: createElement("span"),
      state: createElement("span", { className: "state" }),
      canvas: createElement("canvas", { width: 960, height: 200 }),
      warning: createElement("p", { className: "alert" }),
      advice: createElement("p", { className: "advice" }),
      statistics: createElement("p", { className: "muted" }),
      storeError: createElement("p", { className: "alert" }),
    };
    const root = createElement(
      "section",
      {},
      createElement("h2", {}, elements.name, elements.state),
      createElement("div", { className: "preview" }, elements.canvas, elements.warning),
      elements.advice,
      elements.statistics,
      elements.storeError,
    );
    tiles.set(key, { ...elements, root, lastSeenMsByProblem: new Map() });
  }
  return tiles.get(key);
}

export function countSources() {
  const sourceTiles = [...tiles.values()].filter((tile) => tile.source);
  return {
    totalCount: sourceTiles.length,
    runningCount: sourceTiles.filter((tile) => !FINAL_STATES.includes(tile.source.status.state)).length,
    problemCount: sourceTiles.filter((tile) => tile.hasProblem).length,
  };
}

export function clearSources() {
  tiles.clear();
  getElement("sources").replaceChildren();
}

export function updateSource(key, source, createdMs) {
  if (source) return void Object.assign(getOrCreateTile(key), { source, statusCreatedMs: createdMs });
  tiles.get(key)?.root.remove();
  tiles.delete(key);
}

export async function updatePreview(key, preview, createdMs) {
  const image = preview && (await loadImage(preview.image_url).catch(() => null));
  if (!image) return;
  const tile = Object.assign(getOrCreateTile(key), { preview, previewCreatedMs: createdMs });
  const [width, height] = preview.size_wh;
  const { canvas } = tile;
  if (canvas.width !== image.width || canvas.height !== image.height) Object.assign(canvas, { width: image.width, height: image.height });
  const context = canvas.getContext("2d");
  context.setTransform(image.width / width, 0, 0, image.width / width, 0, 0);
  context.drawImage(image, 0, 0, width, height);
  // The frame's pixels for each CSS pixel, so that labels have the same size on every screen.
  const scale = canvas.clientWidth ? Math.max(width / canvas.clientWidth, height / canvas.clientHeight) : 1;
  Object.assign(context, { lineWidth: 1.5 * scale, font: `bold ${LABEL_FONT_PX * scale}px sans-serif`, textBaseline: "top" });
  // Only confirmed cracks have an id.
  for (const crack of preview.cracks) {
    context.strokeStyle = crack.id ? "#ff1f1f" : "#ffc400";
    context.stroke(new Path2D(crack.svg_path));
  }
  const labelAnchorsById = new Map(preview.cracks.filter((crack) => crack.id).map((crack) => [crack.id, crack.label_xy]));
  for (const [id, [x, y]] of labelAnchorsById) {
    const label = String(storedFindings.get(`${getDaemonIndex(key)}/${id}`)?.number || id.slice(0, 8));
    const [labelWidth, labelHeight] = [context.measureText(label).width + 8 * scale, (LABEL_FONT_PX + 7) * scale];
    const [left, top] = [Math.min(x + 12 * scale, width - labelWidth), Math.min(y + 12 * scale, height - labelHeight)];
    context.fillStyle = "#000";
    context.fillRect(left, top, labelWidth, labelHeight);
    context.fillStyle = "#fff";
    context.fillText(label, left + 4 * scale, top + 4 * scale);
  }
  for (const problem of preview.problems) tile.lastSeenMsByProblem.set(problem, createdMs);
}

function formatAdvice({ lastSeenMsByProblem, preview }, nowMs) {
  const lines = [...lastSeenMsByProblem]
    .filter(([, lastSeenMs]) => nowMs - lastSeenMs < ADVICE_DURATION_MS)
    .map(([problem]) => ADVICE_BY_PROBLEM[problem]);
  const targetText = getElement("target-width-mm").value;
  const [targetWidthMm, minWidthMm] = [parseLengthMm(targetText), preview.min_measurable_width_mm];
  if (targetWidthMm === 0 || Number.isNaN(targetWidthMm)) lines.push(`“${targetText}” is not a width. Enter one such as 0.3 mm or 0.012 in.`);
  else if (targetWidthMm && !minWidthMm) lines.push("No scale, so widths cannot be measured: give the daemon a range.");
  else if (targetWidthMm && minWidthMm > targetWidthMm * (1 + WIDTH_TOLERANCE)) {
    const zoomFactor = Math.ceil(Number(((10 * minWidthMm) / targetWidthMm).toFixed(6))) / 10;
    lines.push(`Too far to measure ${formatEnteredWidthMm(targetWidthMm)}: go ${zoomFactor}× closer, or zoom in.`);
  }
  return lines.join("\n");
}

function formatState(state, isLive, isStream) {
  if (isLive) return isStream ? "live" : "reading a file";
  return state === "live" ? "delayed" : state;
}

function renderTile(tile, nowMs) {
  const { status, frames_per_s: framesPerS, is_stream: isStream } = tile.source;
  const isFinished = FINAL_STATES.includes(status.state);
  // The server passes on no status while it loads a snapshot, but previews continue.
  const silenceMs = nowMs - Math.max(tile.statusCreatedMs, tile.previewCreatedMs ?? -Infinity);
  const state = !isFinished && silenceMs > STATUS_TIMEOUT_MS ? "no signal" : status.state;
  const ageS = Math.max(nowMs - tile.previewCreatedMs, 0) / 1000;
  const isLive = state === "live" && ageS <= MAX_PREVIEW_AGE_S;
  const ageText = tile.preview ? `preview ${ageS < 10 ? ageS.toFixed(1) : Math.round(ageS)} s old` : "no preview";
  tile.root.className = `source ${isLive ? "" : "stale"} ${state === "ended" ? "ended" : ""}`;
  setText(tile.name, status.source);
  setText(tile.state, formatState(state, isLive, isStream));
  const hasNoVideo = isStream && state === "stalled";
  const heading = isFinished ? "Ended" : hasNoVideo ? `No video from the drone\nNOT LIVE: ${ageText}` : `NOT LIVE: ${ageText}`;
  setText(tile.warning, isLive ? "" : [heading, status.reason].filter(Boolean).join("\n"));
  const advice = isLive ? formatAdvice(tile, nowMs) : "";
  const targetWidthMm = parseLengthMm(getElement("target-width-mm").value);
  const isCloseEnough = isLive && !advice && targetWidthMm > 0;
  setText(tile.advice, isCloseEnough ? `Close enough to measure ${formatEnteredWidthMm(targetWidthMm)}.` : advice);
  tile.advice.classList.toggle("satisfied", isCloseEnough);
  tile.hasProblem = Boolean(advice || status.store_error || (!isLive && state !== "ended"));
  setText(tile.storeError, status.store_error ? `Findings are not being stored: ${status.store_error}` : "");
  const minWidthMm = tile.preview?.min_measurable_width_mm;
  const statistics = [
    !isFinished && ageText,
    state === "live" && framesPerS !== null ? `${framesPerS.toFixed(0)} frames/s` : `${status.frames_analysed} frames`,
    `${status.frames_dropped} dropped`,
    status.frames_damaged && `${status.frames_damaged} damaged`,
    isLive && minWidthMm && `measures from ${formatLengthMm(minWidthMm)}`,
  ];
  setText(tile.statistics, statistics.filter(Boolean).join(" · "));
}

export function renderSources() {
  // A tile whose preview arrived before its first status stays hidden until that status arrives.
  const visibleTiles = [...tiles.keys()].sort().map((key) => tiles.get(key)).filter((tile) => tile.source);
  if (visibleTiles.some((tile) => !tile.root.isConnected)) {
    getElement("sources").replaceChildren(...visibleTiles.map((tile) => tile.root));
  }
  setText(getElement("target-width-unit"), getUnits());
  for (const tile of visibleTiles) renderTile(tile, performance.now());
  emitEvent("sources-rendered");
}

persistInput(getElement("target-width-mm"), TARGET_WIDTH_STORAGE_KEY);
setInterval(renderSources, RENDER_INTERVAL_MS);
document.addEventListener("visibilitychange", renderSources);
