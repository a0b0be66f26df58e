// The pan-and-zoom view. Slide coordinates are in µm; `view.scale` is CSS pixels per µm.
"use strict";
const data = JSON.parse(getElement("slide-data").textContent);
const canvas = document.querySelector(".stage canvas");
const context = canvas.getContext("2d");
const [width, height] = data.size;
const MAX_SCALE = 6, MAX_LABELED_REGIONS = 12, PRINT_SIDE_PX = 680, PRINT_PIXEL_RATIO = 3;
const getColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const isLayerVisible = (layer) => getElement(`show-${layer}`).checked;
const view = { x: width / 2, y: height / 2, scale: 0 };
const size = { width: 1, height: 1, ratio: 1 }; // of the canvas in CSS pixels, and device pixels for each
let selected = null, screenView = null; // screenView is kept while printing

const overview = Object.assign(new Image(), { src: getElement("overview").getAttribute("href") });
const regions = readRegions();
const crops = [...document.querySelectorAll("img[data-box]")]
  .map((image) => ({ image, box: image.dataset.box.split(" ").map(Number) }));

function readRegions() {
  const all = data.rank.map((rank, index) => ({
    rank, index, dcis: data.dcis[index], invasive: data.invasive[index], bounds: data.bounds[index],
    unusual: data.unusual[index], flagged: data.dcis[index] || data.invasive[index], path: new Path2D(),
  }));
  const text = atob(data.points), bytes = new Uint8Array(text.length);
  for (let offset = 0; offset < text.length; offset++) bytes[offset] = text.charCodeAt(offset);
  const points = new Float32Array(bytes.buffer);
  let offset = 0;
  data.ringLengths.forEach((length, ring) => {
    const { path } = all[data.ringRegions[ring]];
    path.moveTo(points[offset++], points[offset++]);
    for (let point = 1; point < length; point++) path.lineTo(points[offset++], points[offset++]);
  });
  return all;
}

const hatchPattern = (() => {
  const tile = Object.assign(document.createElement("canvas"), { width: 8, height: 8 }).getContext("2d");
  tile.fillStyle = "#ffffff50";
  tile.fillRect(0, 0, 8, 8);
  tile.fillStyle = "#000";
  for (let x = 0; x < 8; x++) for (const y of [7 - x, (8 - x) % 8]) tile.fillRect(x, y, 1, 1);
  return context.createPattern(tile.canvas, "repeat");
})();

const getFitScale = (w, h) => Math.min(size.width / w, size.height / h);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const isRegionVisible = (region) => isLayerVisible(region.flagged ? "flagged" : "unflagged");

function toSlidePoint(event) {
  const box = canvas.getBoundingClientRect();
  return {
    x: view.x + (event.clientX - box.left - box.width / 2) / view.scale,
    y: view.y + (event.clientY - box.top - box.height / 2) / view.scale,
  };
}

let frame = 0;
function requestDraw() {
  frame ||= requestAnimationFrame(() => { frame = 0; draw(); });
}

function moveTo(x, y, scale) {
  const minScale = getFitScale(width, height);
  view.scale = clamp(scale, minScale, Math.max(minScale, MAX_SCALE));
  view.x = clamp(x, 0, width);
  view.y = clamp(y, 0, height);
  requestDraw();
}

function zoom(factor, anchor = { ...view }) {
  const previousScale = view.scale;
  moveTo(view.x, view.y, previousScale * factor);
  const ratio = previousScale / view.scale;
  moveTo(anchor.x + (view.x - anchor.x) * ratio, anchor.y + (view.y - anchor.y) * ratio, view.scale);
}

const pan = (dx, dy) => moveTo(view.x + dx / view.scale, view.y + dy / view.scale, view.scale);
const fitSlide = () => moveTo(width / 2, height / 2, 0);

function draw() {
  const { ratio } = size, scale = view.scale * ratio;
  canvas.width = size.width * ratio;
  canvas.height = size.height * ratio;
  const toCanvas = [scale, 0, 0, scale, canvas.width / 2 - view.x * scale, canvas.height / 2 - view.y * scale];
  if (getElement("excluded") && isLayerVisible("excluded")) {
    context.setTransform(...toCanvas);
    context.drawImage(getElement("excluded"), 0, 0, width, height);
    context.setTransform(ratio, 0, 0, ratio, 0, 0);
    context.globalCompositeOperation = "source-in";
    context.fillStyle = hatchPattern;
    context.fillRect(0, 0, size.width, size.height);
  }
  context.setTransform(...toCanvas);
  drawImages();
  drawOutlines();
  drawScaleBar();
  // The SVG is the fallback until the first draw, and where scripts are disabled.
  document.querySelector(".stage svg").setAttribute("hidden", "");
}

// Each image is composited under the earlier ones.
function drawImages() {
  context.save();
  context.beginPath();
  context.rect(0, 0, width, height);
  context.clip();
  context.globalCompositeOperation = "destination-over";
  if (isLayerVisible("tissue")) {
    context.globalAlpha = 0.75;
    context.drawImage(getElement("tissue"), 0, 0, width, height);
    context.globalAlpha = 1;
  }
  const overviewScale = overview.naturalWidth / width;
  if (view.scale > overviewScale) for (const { image, box } of crops) context.drawImage(image, ...box);
  context.imageSmoothingQuality = view.scale < overviewScale ? "medium" : "low";
  context.drawImage(overview, 0, 0, width, height);
  context.restore();
}

function drawOutlines() {
  const halfWidth = size.width / 2 / view.scale, halfHeight = size.height / 2 / view.scale;
  const visible = regions.filter(({ bounds: [left, top, right, bottom] }) =>
    right > view.x - halfWidth && left < view.x + halfWidth && bottom > view.y - halfHeight && top < view.y + halfHeight);
  const flagged = isLayerVisible("flagged") ? visible.filter((region) => region.flagged) : [];
  const unflagged = isLayerVisible("unflagged") ? visible.filter((region) => !region.flagged) : [];
  const lineScale = view.scale > 0.15 ? 1 : 0.65;
  const stroke = (group, style, pixels, dashes = []) => {
    Object.assign(context, { strokeStyle: style, lineWidth: lineScale * pixels / view.scale, lineJoin: "bevel" });
    context.setLineDash(dashes.map((length) => length / view.scale));
    for (const { path } of group) context.stroke(path);
  };
  context.globalCompositeOperation = "source-over";
  stroke(visible.filter((region) => region === selected && isRegionVisible(region)), "#ffffffa0", 11);
  if (data.roi) {
    stroke([{ path: new Path2D(data.roi) }], "#fff", 6);
    stroke([{ path: new Path2D(data.roi) }], "#15703f", 3.5);
  }
  if (lineScale === 1) stroke(unflagged, "#fff9", 3.4);
  stroke(unflagged, getColor("benign"), 1.6);
  stroke(unflagged.filter((region) => region.unusual), "#e0b000", 3, [3, 3]);
  stroke(flagged, "#fff", 5.5);
  stroke(flagged.filter((region) => !region.dcis), getColor("invasive"), 3);
  stroke(flagged.filter((region) => region.dcis), getColor("dcis"), 3);
  stroke(flagged.filter((region) => region.invasive), "#000", 3, [6 * lineScale, 6 * lineScale]);
  drawNumbers(flagged.slice(0, MAX_LABELED_REGIONS));
}

// Draws each rank above its region, unless it would overlap an earlier label.
function drawNumbers(group) {
  const labelBoxes = [];
  context.setTransform(size.ratio, 0, 0, size.ratio, canvas.width / 2, canvas.height / 2);
  Object.assign(context, { font: "lineScale 12px sans-serif", textAlign: "center", textBaseline: "middle" });
  for (const { rank, bounds: [left, top, right] } of group) {
    const x = ((left + right) / 2 - view.x) * view.scale, y = (top - view.y) * view.scale - 13;
    const halfWidth = context.measureText(rank).width / 2 + 5;
    if (labelBoxes.some((other) => Math.abs(other.x - x) < other.halfWidth + halfWidth && Math.abs(other.y - y) < 17)) continue;
    labelBoxes.push({ x, y, halfWidth });
    context.fillStyle = "#1b2129";
    context.fillRect(x - halfWidth, y - 8, 2 * halfWidth, 16);
    context.fillStyle = "#fff";
    context.fillText(rank, x, y + 1);
  }
}

function drawScaleBar() {
  const maxLengthUm = Math.min(140, 0.6 * size.width) / view.scale, power = 10 ** Math.floor(Math.log10(maxLengthUm));
  const length = [5, 2, 1].find((step) => step * power <= maxLengthUm) * power;
  // A percentage stays true when a printer scales the stage.
  getElement("scale").style.width = `${100 * length * view.scale / size.width}%`;
  getElement("scale").textContent = length < 1000 ? `${length} µm` : `${length / 1000} mm`;
}

function selectRegion(region) {
  selected = region;
  getElement("selected").hidden = !region;
  history.replaceState(null, "", region ? `#region-${region.rank}` : location.pathname);
  if (region) {
    const [score, invasive, area] = data.values[region.index];
    const flags = [region.dcis && "DCIS", region.invasive && "invasive"].filter(Boolean).join(" and ");
    getElement("selected").textContent = `Region ${region.rank} · ${flags ? `flagged as ${flags}` : "not flagged"} · ` +
      (region.unusual ? "unusual, so its scores are unreliable · " : "") +
      `DCIS score ${score} · invasive score ${invasive} · ${area} mm²`;
  }
  requestDraw();
}

function showRegion(region) {
  const [left, top, right, bottom] = region.bounds;
  moveTo((left + right) / 2, (top + bottom) / 2, Math.min(2, 0.75 * getFitScale(right - left, bottom - top)));
  selectRegion(region);
}

function showHashRegion(hash) {
  const region = regions.find(({ rank }) => hash === `#region-${rank}`);
  if (!region) return;
  showRegion(region);
  getElement("viewer").scrollIntoView({ block: "nearest" });
  canvas.focus({ preventScroll: true });
}

function stepRegion(direction) {
  const visible = regions.filter(isRegionVisible);
  if (direction < 0) visible.reverse();
  const next = selected && visible.find(({ index }) => (index - selected.index) * direction > 0) || visible[0];
  if (next) showHashRegion(`#region-${next.rank}`);
}

// A printed page shows the whole slide, on a canvas with the slide's own aspect ratio as in report.css.
function setPrinting(isPrinting) {
  if (isPrinting === Boolean(screenView)) return;
  if (isPrinting) {
    const scale = PRINT_SIDE_PX / Math.max(width, height);
    screenView = { ...view };
    Object.assign(size, { width: width * scale, height: height * scale, ratio: PRINT_PIXEL_RATIO });
    fitSlide();
    draw();
    // Makes Chromium print the pixels. It would otherwise replay the drawing commands, unmasked and at a wrong scale.
    context.putImageData(context.getImageData(0, 0, canvas.width, canvas.height), 0, 0);
  } else {
    Object.assign(view, screenView);
    screenView = null;
    measureCanvas();
  }
}

function measureCanvas() {
  if (screenView) return;
  Object.assign(size, { width: canvas.clientWidth, height: canvas.clientHeight, ratio: devicePixelRatio });
  moveTo(view.x, view.y, view.scale);
}

const pointers = new Map();
let dragDistance = 0;
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
  dragDistance = 0;
};
canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
canvas.onpointermove = (event) => {
  const last = pointers.get(event.pointerId);
  if (!last) return;
  pointers.set(event.pointerId, event);
  const other = [...pointers.values()].find((pointer) => pointer !== event);
  const getDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  dragDistance += getDistance(event, last);
  if (other) zoom(getDistance(event, other) / Math.max(1, getDistance(last, other)), toSlidePoint(other));
  else pan(last.clientX - event.clientX, last.clientY - event.clientY);
};
canvas.onclick = (event) => {
  if (dragDistance > 4) return;
  const { x, y } = toSlidePoint(event);
  context.resetTransform();
  selectRegion(regions.find((region) => isRegionVisible(region) && context.isPointInPath(region.path, x, y, "evenodd")));
};
canvas.ondblclick = (event) => zoom(2, toSlidePoint(event));
// Until the view is clicked the wheel scrolls the page, which the view would otherwise trap.
canvas.addEventListener("wheel", (event) => {
  if (document.activeElement !== canvas && !event.ctrlKey) return;
  event.preventDefault();
  zoom(Math.exp(-clamp(event.deltaY, -40, 40) / 150), toSlidePoint(event));
}, { passive: false });
onkeydown = (event) => {
  const action = { n: () => stepRegion(1), p: () => stepRegion(-1) }[event.key] ?? (event.target === canvas && {
    ArrowLeft: () => pan(-80, 0), ArrowRight: () => pan(80, 0), ArrowUp: () => pan(0, -80), ArrowDown: () => pan(0, 80),
    "+": () => zoom(1.6), "=": () => zoom(1.6), "-": () => zoom(1 / 1.6), 0: fitSlide,
  }[event.key]);
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
getElement("zoom-in").onclick = () => zoom(1.6);
getElement("zoom-out").onclick = () => zoom(1 / 1.6);
getElement("fit").onclick = fitSlide;
getElement("next").onclick = () => stepRegion(1);
getElement("previous").onclick = () => stepRegion(-1);
getElement("viewer").onchange = () => {
  for (const key of document.querySelectorAll(".tissue-key")) key.hidden = !isLayerVisible("tissue");
  requestDraw();
};
for (const link of document.querySelectorAll('a[href^="#region-"]')) {
  link.onclick = (event) => {
    event.preventDefault(); // Following the link would add a history entry.
    showHashRegion(link.hash);
    const box = event.target.closest(".detail")?.querySelector("img").dataset.box.split(" ").map(Number);
    if (box) moveTo(box[0] + box[2] / 2, box[1] + box[3] / 2, getFitScale(box[2], box[3]));
  };
}
onhashchange = () => showHashRegion(location.hash);
onload = async () => {
  await overview.decode();
  // The finest crop goes on top; sizes are known only now.
  crops.sort((a, b) => b.image.naturalWidth / b.box[2] - a.image.naturalWidth / a.box[2]);
  measureCanvas();
  showHashRegion(location.hash);
  new ResizeObserver(measureCanvas).observe(canvas);
  watchPrinting(setPrinting);
};
