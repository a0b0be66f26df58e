// The canvas over the slide: outlines, the heat map, the ruler and the outline that is being drawn.
import { getElement } from "../common.js";
import { formatLength } from "./stage.js";

// With more visible shapes than this, a moving view transforms the last frame and redraws once it is still.
const MAX_LIVE_SHAPES = 250, SETTLE_DELAY_MS = 90;
const MIN_OUTLINE_PX = 5;
const HEAT_COLORS = ["#440154", "#482878", "#3e4989", "#31688e", "#26828e", "#1f9e89", "#35b779", "#6ece58", "#b5de2b", "#fde725"];
const rootStyle = getComputedStyle(document.documentElement);
const COLORS = Object.fromEntries(["dcis", "invasive", "benign", "artefact"].map((name) => [name, rootStyle.getPropertyValue(`--${name}`)]));

// An outline, from rings of level-0 x and y values. `bounds` and `path` are in µm.
export class Shape {
  #rings; #mpp; #path;

  constructor(rings, mpp) {
    this.#rings = rings;
    this.#mpp = mpp;
    const bounds = [Infinity, Infinity, -Infinity, -Infinity];
    for (const ring of rings) {
      ring.forEach((value, index) => {
        const axis = index & 1;
        bounds[axis] = Math.min(bounds[axis], value * mpp[axis]);
        bounds[axis + 2] = Math.max(bounds[axis + 2], value * mpp[axis]);
      });
    }
    this.bounds = bounds;
    this.size = Math.max(bounds[2] - bounds[0], bounds[3] - bounds[1]);
  }

  get path() {
    if (this.#path) return this.#path;
    const path = new Path2D(), [scaleX, scaleY] = this.#mpp;
    for (const ring of this.#rings) {
      path.moveTo(ring[0] * scaleX, ring[1] * scaleY);
      for (let index = 2; index < ring.length; index += 2) path.lineTo(ring[index] * scaleX, ring[index + 1] * scaleY);
    }
    return this.#path = path;
  }

  intersects({ x, y, width, height }) {
    const [left, top, right, bottom] = this.bounds;
    return right >= x && left <= x + width && bottom >= y && top <= y + height;
  }
}

export class Overlay {
  #canvas = getElement("overlay");
  #context = this.#canvas.getContext("2d");
  #stage; #state; #drawnView = null; #visibleCount = 0; #settleTimer = 0; #transform = "";

  // `state` is main.js's; the overlay only reads it.
  constructor(stage, state) {
    this.#stage = stage;
    this.#state = state;
    stage.viewer.addHandler("update-viewport", () => this.#followView());
    getElement("heat-legend").style.setProperty("--gradient", `linear-gradient(90deg, ${HEAT_COLORS})`);
  }

  containsPoint(shape, [x, y]) {
    this.#context.resetTransform();
    return shape.intersects({ x, y, width: 0, height: 0 }) && this.#context.isPointInPath(shape.path, x, y, "evenodd");
  }

  draw() {
    clearTimeout(this.#settleTimer);
    const canvas = this.#canvas, context = this.#context, state = this.#state;
    const view = this.#drawnView = this.#stage.getView(), scale = view.scale * devicePixelRatio;
    const [width, height] = [view.width, view.height].map((sideUm) => Math.round(sideUm * scale));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    canvas.style.transform = "";
    context.reset();
    context.setTransform(scale, 0, 0, scale, -view.x * scale, -view.y * scale);
    const regions = state.regions.filter((item) => item.shape.intersects(view));
    const decided = state.decisions.filter((item) => item.shape.intersects(view));
    this.#visibleCount = state.showOutlines || state.showHeatMap ? regions.length + decided.length : 0;
    if (state.showHeatMap) this.#drawHeatMap(regions);
    if (state.showOutlines) this.#drawOutlines(regions.filter((item) => !item.decision), decided);
    if (this.#stage.config.roi) this.#drawRegionOfInterest();
    this.#drawTool();
  }

  #followView() {
    const view = this.#stage.getView(), drawn = this.#drawnView;
    if (drawn && Object.keys(view).every((key) => view[key] === drawn[key])) return void (this.#canvas.style.transform = "");
    if (this.#visibleCount <= MAX_LIVE_SHAPES) return this.draw();
    const transform = `translate(${(drawn.x - view.x) * view.scale}px, ${(drawn.y - view.y) * view.scale}px) scale(${view.scale / drawn.scale})`;
    if (transform === this.#transform && this.#canvas.style.transform) return;
    this.#canvas.style.transform = this.#transform = transform;
    clearTimeout(this.#settleTimer);
    this.#settleTimer = setTimeout(() => this.draw(), SETTLE_DELAY_MS);
  }

  #drawRegionOfInterest() {
    const items = [{ shape: { size: Infinity, path: new Path2D(this.#stage.config.roi) } }];
    this.#strokeItems(items, "#fff", 6);
    this.#strokeItems(items, "#15703f", 3.5);
  }

  #drawHeatMap(regions) {
    const context = this.#context;
    context.globalAlpha = 0.68;
    for (const { shape, region } of regions) {
      const score = Math.max(region.score, region.invasive_score);
      context.fillStyle = HEAT_COLORS[Math.min(Math.floor(score * HEAT_COLORS.length), HEAT_COLORS.length - 1)];
      context.fill(shape.path, "evenodd");
    }
    context.globalAlpha = 1;
  }

  // A dashed line is the model's flag, and a solid one a reviewer's decision.
  #drawOutlines(undecided, decided) {
    const { selected } = this.#state, thickness = this.#drawnView.scale > 0.15 ? 1 : 0.65;
    const flagged = undecided.filter(({ region }) => region.dcis || region.invasive);
    const unflagged = undecided.filter(({ region }) => !region.dcis && !region.invasive);
    this.#strokeItems(unflagged.filter(({ region }) => !region.unusual), "#1f4e79", 1);
    this.#strokeItems(unflagged.filter(({ region }) => region.unusual), "#a87b00", 2.5 * thickness, [3, 3]);
    if (selected) this.#strokeItems([selected], "#201c33", 8.5);
    this.#strokeItems([...flagged, ...decided], "#fff", 5.5 * thickness);
    if (selected) this.#strokeItems([selected], "#fff", 5.5);
    const dashes = this.#visibleCount > MAX_LIVE_SHAPES ? [] : [10 * thickness, 5 * thickness];
    this.#strokeItems(flagged.filter(({ region }) => !region.dcis), COLORS.invasive, 3 * thickness, dashes);
    this.#strokeItems(flagged.filter(({ region }) => region.dcis), COLORS.dcis, 3 * thickness, dashes);
    for (const [label, color] of Object.entries(COLORS)) {
      this.#strokeItems(decided.filter(({ decision }) => decision.label === label), color, 3.5 * thickness);
    }
  }

  #strokeItems(items, color, widthPx, dashesPx = []) {
    const context = this.#context, { scale } = this.#drawnView;
    Object.assign(context, { strokeStyle: color, fillStyle: color, lineWidth: widthPx / scale, lineJoin: "bevel" });
    context.setLineDash(dashesPx.map((length) => length / scale));
    for (const { shape } of items) {
      if (shape.size * scale >= MIN_OUTLINE_PX) {
        context.stroke(shape.path);
      } else {
        const [left, top, right, bottom] = shape.bounds, side = (widthPx + 1) / scale;
        context.fillRect((left + right - side) / 2, (top + bottom - side) / 2, side, side);
      }
    }
  }

  #drawTool() {
    const { tool, toolPoints } = this.#state, context = this.#context, { x, y, scale } = this.#drawnView;
    if (!toolPoints.length) return;
    const points = toolPoints.map((point) => [(point[0] - x) * scale, (point[1] - y) * scale]);
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.setLineDash([]);
    context.beginPath();
    for (const point of points) context.lineTo(...point);
    if (tool === "drawing") context.closePath();
    for (const point of [points[0], points.at(-1)]) context.roundRect(point[0] - 2, point[1] - 2, 4, 4, 2);
    for (const [strokeStyle, lineWidth] of [["#fff", 5.5], ["#201c33", 2.5]]) Object.assign(context, { strokeStyle, lineWidth }).stroke();
    if (tool !== "ruler" || points.length < 2) return;
    const text = formatLength(measureRuler(toolPoints)), [start, end] = points;
    const centerX = (start[0] + end[0]) / 2, centerY = (start[1] + end[1]) / 2 - 20;
    Object.assign(context, { font: `600 14px ${rootStyle.fontFamily}`, textAlign: "center", textBaseline: "middle", fillStyle: "#201c33" });
    const width = context.measureText(text).width + 16;
    context.beginPath();
    context.roundRect(centerX - width / 2, centerY - 12, width, 24, 6);
    context.fill();
    Object.assign(context, { fillStyle: "#fff" }).fillText(text, centerX, centerY + 1);
  }
}

// The distance in µm between the ruler's two points.
export const measureRuler = ([start, end]) => Math.hypot(end[0] - start[0], end[1] - start[1]);
