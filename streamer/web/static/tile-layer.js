// A Leaflet layer of the server's tiles. It retries failed tiles, and limits the number of concurrent requests,
// because a browser has only six connections to a server and edits must not wait for them.
import { createElement } from "./dom.js";
import { fetchOrThrow, isClientError } from "./http.js";

// A tile is shown at half its size, so that the image is never enlarged before it reaches its native resolution.
const TILE_PX = 512;
const MAX_CONCURRENT_REQUESTS = 2;
const RETRY_DELAY_MS = 1500;
const queuedTiles = [];
let activeRequestCount = 0;

async function loadQueuedTiles() {
  if (activeRequestCount >= MAX_CONCURRENT_REQUESTS) return;
  activeRequestCount += 1;
  while (queuedTiles.length) {
    const tile = queuedTiles.shift();
    const { url, image, layer, done } = tile;
    if (!image.isConnected) continue;
    try {
      const response = await fetchOrThrow(url);
      image.src = URL.createObjectURL(await response.blob());
      await image.decode().finally(() => URL.revokeObjectURL(image.src));
      if (response.headers.has("X-Substitute-Image")) layer.fire("substitute");
      if (image.isConnected) done(null, image);
    } catch (error) {
      if (!isClientError(error)) setTimeout(() => queueTile(tile), RETRY_DELAY_MS);
      else if (image.isConnected) done(error, image);
    }
  }
  activeRequestCount -= 1;
}

function queueTile(tile) {
  queuedTiles.push(tile);
  queueMicrotask(loadQueuedTiles); // Leaflet attaches the image only after `createTile` has returned.
}

const TileLayer = L.GridLayer.extend({
  createTile({ x, y, z }, done) {
    const image = createElement("img", { alt: "" });
    queueTile({ url: `${this.options.url}&zoom=${z + 1}&column=${x}&row=${y}`, image, layer: this, done });
    return image;
  },
});

// `url` already has a query. At `nativeZoom`, a tile has the resolution of the finest image.
export const createTileLayer = (url, bounds, nativeZoom) =>
  new TileLayer({ url, bounds, tileSize: TILE_PX / 2, minZoom: -24, maxZoom: 24, maxNativeZoom: nativeZoom - 1, updateWhenZooming: false });
