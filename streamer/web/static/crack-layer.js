// Draws the centrelines and numbers of many cracks on one canvas, and finds the crack at a point.
// A Leaflet object for each crack would be too slow for a surface with thousands.
import { createElement } from "./dom.js";
import { toLatLng, toPoint } from "./plane-map.js";

const HIT_RADIUS_PX = 14;
const LABEL_HEIGHT_PX = 20;
const LABEL_GAP_PX = 9;
const LABEL_CELL_PX = 44;
const MIN_LABELLED_SIZE_PX = 10;

function computeBox(polylines) {
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  for (const polyline of polylines) {
    for (const [x, y] of polyline) {
      box[0] = Math.min(box[0], x);
      box[1] = Math.min(box[1], y);
      box[2] = Math.max(box[2], x);
      box[3] = Math.max(box[3], y);
    }
  }
  return box;
}

const intersectsBox = (a, b) => a[0] <= b[2] && a[2] >= b[0] && a[1] <= b[3] && a[3] >= b[1];

export class CrackLayer {
  #canvas = createElement("canvas", { className: "crack-layer" });
  #cracksByKey = new Map();
  #labels = [];
  #map;
  #getStyle;

  // `getStyle(key)` returns {colour, label, isDashed, hasLine}, or null for a crack that is not drawn.
  constructor(map, getStyle) {
    [this.#map, this.#getStyle] = [map, getStyle];
    map.createPane("cracks").append(this.#canvas);
    map.on("move resize", () => this.drawCracks());
  }

  // `cracks` are [key, polylines] pairs, most important first.
  setCracks(cracks) {
    this.#cracksByKey = new Map(cracks.map(([key, polylines]) => [key, { key, polylines, box: computeBox(polylines) }]));
    this.drawCracks();
  }

  getCrack(key) {
    return this.#cracksByKey.get(key);
  }

  drawCracks() {
    const [map, canvas] = [this.#map, this.#canvas];
    const { x: width, y: height } = map.getSize();
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    L.DomUtil.setPosition(canvas, map.containerPointToLayerPoint([0, 0]));
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    const scale = 2 ** map.getZoom();
    const viewBox = [[0, 0], [width, height]].flatMap((corner) => toPoint(map.containerPointToLatLng(corner)));
    const project = ([x, y]) => [(x - viewBox[0]) * scale, (y - viewBox[1]) * scale];
    const pathsByStyle = new Map();
    const labelsByCell = new Map();
    for (const { key, polylines, box } of this.#cracksByKey.values()) {
      const style = intersectsBox(box, viewBox) && this.#getStyle(key);
      if (!style) continue;
      const styleKey = `${style.colour} ${style.isDashed}`;
      if (!pathsByStyle.has(styleKey)) pathsByStyle.set(styleKey, { ...style, path: new Path2D() });
      const { path } = pathsByStyle.get(styleKey);
      const projected = polylines.map((polyline) => polyline.map(project));
      for (const polyline of style.hasLine ? projected : []) {
        path.moveTo(...polyline[0]);
        for (const point of polyline) path.lineTo(...point);
      }
      if (scale * Math.max(box[2] - box[0], box[3] - box[1]) < MIN_LABELLED_SIZE_PX) continue;
      const longest = projected.reduce((a, b) => (b.length > a.length ? b : a));
      const visiblePoints = longest.filter(([x, y]) => x > 0 && y > 0 && x < width && y < height);
      const anchor = visiblePoints[visiblePoints.length >> 1];
      const cell = anchor?.map((value) => Math.round(value / LABEL_CELL_PX)).join();
      if (anchor && !labelsByCell.has(cell)) labelsByCell.set(cell, { ...style, key, anchor });
    }
    Object.assign(context, { lineCap: "round", lineJoin: "round", font: "bold 14px system-ui, sans-serif", textBaseline: "middle" });
    for (const { colour, isDashed, path } of pathsByStyle.values()) {
      context.setLineDash(isDashed ? [3, 6] : []);
      // The white casing keeps every colour visible on grey concrete.
      Object.assign(context, { strokeStyle: "#fffa", lineWidth: 4 }).stroke(path);
      Object.assign(context, { strokeStyle: colour, lineWidth: 2.2 }).stroke(path);
    }
    this.#labels = [];
    for (const label of labelsByCell.values()) {
      label.width = context.measureText(label.label).width + 10;
      // The label is above and to the right of its anchor, unless it would leave the view there.
      const [x, y] = label.anchor;
      label.left = x + LABEL_GAP_PX + label.width <= width ? x + LABEL_GAP_PX : x - LABEL_GAP_PX - label.width;
      label.top = y >= LABEL_GAP_PX + LABEL_HEIGHT_PX ? y - LABEL_GAP_PX - LABEL_HEIGHT_PX : y + LABEL_GAP_PX;
      label.box = [label.left, label.top, label.left + label.width, label.top + LABEL_HEIGHT_PX];
      if (this.#labels.some((other) => intersectsBox(other.box, label.box))) continue;
      this.#labels.push(label);
      context.fillStyle = label.colour;
      context.fillRect(label.left, label.top, label.width, LABEL_HEIGHT_PX);
      context.fillStyle = "#fff";
      context.fillText(label.label, label.left + 5, label.top + LABEL_HEIGHT_PX / 2 + 1);
    }
  }

  // Returns the key of the crack whose label or centreline is at a Leaflet mouse event.
  findCrack({ containerPoint: { x, y }, latlng }) {
    const label = this.#labels.find(({ box }) => intersectsBox(box, [x, y, x, y]));
    return label?.key ?? this.#findNearestCrack(latlng);
  }

  // Returns null if no centreline is within `HIT_RADIUS_PX`.
  #findNearestCrack(latlng) {
    const target = L.point(toPoint(latlng));
    let minDistance = HIT_RADIUS_PX / 2 ** this.#map.getZoom();
    const searchBox = [target.x - minDistance, target.y - minDistance, target.x + minDistance, target.y + minDistance];
    let nearest = null;
    for (const crack of this.#cracksByKey.values()) {
      if (!intersectsBox(crack.box, searchBox)) continue;
      for (const polyline of crack.polylines) {
        polyline.forEach((vertex, index) => {
          const point = L.LineUtil.closestPointOnSegment(target, L.point(vertex), L.point(polyline[index + 1] ?? vertex));
          if (point.distanceTo(target) < minDistance) [minDistance, nearest] = [point.distanceTo(target), crack.key];
        });
      }
    }
    return nearest;
  }
}

// Returns the line segments of `polylines` that lie in none of `boxes`, or only partly.
export function listSegmentsOutside(polylines, boxes) {
  const segments = polylines.flatMap((polyline) => polyline.slice(1).map((point, index) => [polyline[index], point]));
  return segments.filter((segment) => !boxes.some((box) => segment.every((point) => intersectsBox(box, [...point, ...point]))));
}

export const createCentreline = (polylines, options) =>
  L.polyline(polylines.map((polyline) => polyline.map(toLatLng)), { interactive: false, ...options });
