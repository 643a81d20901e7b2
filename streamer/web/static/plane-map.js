// Leaflet maps of a plane whose points are [x, y], with y down. One unit is one CSS pixel at zoom 0.
import { createElement, onEvent } from "./dom.js";
import { formatInteger, formatLengthMm, roundScaleLength, roundScaleLengthMm } from "./quantities.js";

const MAX_SCALE_BAR_PX = 120;
// Pixel centres have integer coordinates, so an image starts at -0.5.
const PLANE_CRS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0.5, 1, 0.5) });

export const toLatLng = ([x, y]) => L.latLng(y, x);
export const toPoint = ({ lat, lng }) => [lng, lat];
export const toBounds = ([left, top, right, bottom]) => L.latLngBounds([top, left], [bottom, right]);
export const toImageBounds = (box) => toBounds(box.map((value) => value - 0.5));

// `getMmPerUnit` returns the scale for the scale bar, or null if it is unknown.
export function createPlaneMap(container, getMmPerUnit, options = {}) {
  const map = L.map(container, {
    crs: PLANE_CRS,
    minZoom: -24,
    maxZoom: 4,
    zoomSnap: 0,
    wheelPxPerZoomLevel: 40,
    zoomAnimation: false,
    fadeAnimation: false,
    attributionControl: false,
    keyboard: false,
    trackResize: false,
    ...options,
  }).setView([0, 0], 0);
  const scaleBar = createElement("div", { className: "scale-bar" });
  Object.assign(L.control({ position: "bottomleft" }), { onAdd: () => scaleBar }).addTo(map);
  map.on("zoom viewreset scalechange", () => {
    const mmPerUnit = getMmPerUnit();
    const lengthPerPx = (mmPerUnit ?? 1) / 2 ** map.getZoom();
    const length = (mmPerUnit ? roundScaleLengthMm : roundScaleLength)(MAX_SCALE_BAR_PX * lengthPerPx);
    scaleBar.style.width = `${length / lengthPerPx}px`;
    scaleBar.textContent = mmPerUnit ? formatLengthMm(length) : `${formatInteger(length)} px`;
  });
  onEvent("units-changed", () => map.fire("scalechange"));
  new ResizeObserver(() => container.offsetWidth && map.invalidateSize({ animate: false })).observe(container);
  return map;
}

export function fitBounds(map, bounds, maxZoom, paddingPx) {
  map.invalidateSize({ animate: false });
  map.fitBounds(bounds, { animate: false, maxZoom, padding: [paddingPx, paddingPx] });
}
