// The viewer's state and actions. An item is a region of the model, a decision, or both: { shape, rank?, region?, decision? }.
import { SLIDE_KEYS, bindKeys, followLink, getElement, sendRequest, showError } from "../common.js";
import { Overlay, Shape, measureRuler } from "./overlay.js";
import { LABEL_TITLES, getItemName, isFlagged, renderComments, renderEvidence, renderPanels } from "./panels.js";
import { Stage, formatLength } from "./stage.js";

const POLL_INTERVAL_MS = 5000, TOAST_DURATION_MS = 4000, EVIDENCE_DELAY_MS = 400, MIN_POINT_SPACING_PX = 4;
const config = JSON.parse(getElement("viewer-config").textContent);
const state = {
  regions: [], // by rank
  order: [], // region indices, flagged ones first
  decisions: [], // an item for each decision's own outline
  queue: [], // the items that n and p step through
  review: null, selected: null, tool: null, toolPoints: [],
  showOutlines: true, showHeatMap: false, showTissueMap: false, showUnflagged: false,
  pendingAction: null, // the action that takes effect if it is the next one too
};
const stage = new Stage(config), overlay = new Overlay(stage, state);
let tissueLayer = null, toastTimer = 0, taskQueue = Promise.resolve(), lastReviewText = null, hasWriteError = false;

const getJson = async (path, body) => (await sendRequest(config.api + path, body)).json();
const getTarget = (item) => item.rank ? { rank: item.rank } : { decision_id: item.decision.id };
const toMicrometres = (point) => point.map((value, axis) => value * config.mpp[axis]);

// Tasks run one at a time, so that fast typing applies each key to the state that the previous one left.
function enqueueTask(task) {
  taskQueue = taskQueue.then(task).catch((error) => showError(`Failed: ${error.message}.`));
}

function showToast(text) {
  Object.assign(getElement("toast"), { hidden: false, textContent: text });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => getElement("toast").hidden = true, TOAST_DURATION_MS);
}

function render() {
  const { selected, tool } = state;
  const pressed = {
    toggleOutlines: state.showOutlines, toggleHeatMap: state.showHeatMap, toggleTissueMap: state.showTissueMap,
    toggleUnflagged: state.showUnflagged, toggleRuler: tool === "ruler", toggleDrawing: tool === "drawing",
  };
  for (const [name, value] of Object.entries(pressed)) document.querySelector(`[data-action=${name}]`).ariaPressed = value;
  document.querySelector(".stage").classList.toggle("has-tool", Boolean(tool));
  getElement("heat-legend").hidden = !state.showHeatMap;
  getElement("tissue-legend").hidden = !state.showTissueMap;
  getElement("evidence").hidden = !selected;
  overlay.draw();
  if (!state.review) return;
  renderPanels(state, config, (item) => enqueueTask(() => selectItem(item)));
  const isOnSelection = ({ point }) => point && overlay.containsPoint(selected.shape, toMicrometres(point));
  renderComments(selected ? state.review.comments.filter(isOnSelection) : state.review.comments, selected);
}

function applyReview(review) {
  const previousItems = new Map(state.decisions.map((item) => [item.decision.id, item]));
  state.review = review;
  state.decisions = review.decisions.map((decision) =>
    Object.assign(previousItems.get(decision.id) ?? { shape: new Shape(decision.outline, config.mpp) }, { decision }));
  const decisionsById = new Map(review.decisions.map((decision) => [decision.id, decision]));
  for (const item of state.regions) item.decision = decisionsById.get(review.decision_by_rank[item.rank]);
  if (state.selected && !state.selected.rank && !state.decisions.includes(state.selected)) state.selected = null;
  updateQueue();
}

// A decision is an item of its own unless it is on a current region.
function listFreeDecisions() {
  const matchedIds = new Set(Object.values(state.review.decision_by_rank));
  return state.decisions.filter(({ decision }) => decision.drawn || !matchedIds.has(decision.id));
}

function updateQueue() {
  const isQueued = (item) => state.showUnflagged || isFlagged(item) || item.region.unusual || (item.decision && !item.decision.drawn);
  state.queue = [...state.order.map((index) => state.regions[index]).filter(isQueued), ...listFreeDecisions()];
  render();
}

function selectItem(item, { focus = true, immediately = false } = {}) {
  state.selected = item;
  if (state.tool === "drawing") Object.assign(state, { tool: null, toolPoints: [] });
  history.replaceState(null, "", location.pathname + location.search + (item?.rank ? `#region-${item.rank}` : ""));
  if (item && focus) stage.focusBounds(item.shape.bounds, immediately);
  render();
  if (!item) return;
  renderEvidence(null);
  // The delay lets the tiles load first, and skips the regions that are only stepped over.
  setTimeout(async () => {
    await stage.waitForTiles();
    if (state.selected !== item) return;
    const evidence = await getJson(`/evidence?${new URLSearchParams(getTarget(item))}`).catch((error) => error);
    if (state.selected === item) renderEvidence(evidence);
  }, EVIDENCE_DELAY_MS);
}

// Returns the smallest item at `point`, in µm.
function findItem(point) {
  const items = [...listFreeDecisions(), ...state.regions].filter(({ shape }) => overlay.containsPoint(shape, point));
  return items.sort((first, second) => first.shape.size - second.shape.size)[0] ?? null;
}

// Returns the stored event. On failure it shows the cause until a later write succeeds, and returns undefined.
async function postEvent(body, path = "/events") {
  try {
    const review = await getJson(path, body);
    [hasWriteError, lastReviewText] = [false, null];
    showError(null);
    applyReview(review);
    return review.event;
  } catch (error) {
    hasWriteError = true;
    showError(`Not saved: ${error.message}.`);
  }
}

// Shows other reviewers' events. A response that a write has overtaken is dropped.
async function pollReview() {
  const reviewAtStart = state.review;
  try {
    const text = await (await sendRequest(`${config.api}/review`)).text();
    if (!hasWriteError) showError(null);
    if (text === lastReviewText || state.review !== reviewAtStart) return;
    lastReviewText = text;
    applyReview(JSON.parse(text));
  } catch (error) {
    if (!hasWriteError) showError(`This page is out of date: ${error.message}.`);
  }
}

function setTool(tool) {
  if (tool === "drawing") selectItem(null);
  Object.assign(state, { tool: state.tool === tool ? null : tool, toolPoints: [] });
  if (state.tool === "ruler") showToast("Drag, or click two points, to measure.");
  render();
}

function toggleOption(name) {
  state[name] = !state[name];
  updateQueue();
}

// Returns true if `name` was also the previous action; otherwise shows `prompt`.
function confirmAction(name, previousAction, prompt) {
  if (previousAction === name) return true;
  state.pendingAction = name;
  showToast(prompt);
  return false;
}

async function saveDrawing(label) {
  if (state.toolPoints.length < 3) return showToast("Outline the lesion first.");
  const points = state.toolPoints.map((point) => point.map((value, axis) => value / config.mpp[axis]));
  const event = await postEvent({ kind: "decision", label, points });
  if (event) selectItem(state.decisions.find(({ decision }) => decision.id === event.id), { focus: false });
}

const ACTIONS = {
  nextRegion({ previousAction }) {
    const next = state.queue[state.queue.indexOf(state.selected) + 1];
    if (next) return selectItem(next);
    if (confirmAction("nextRegion", previousAction, "No more regions. Press s to sign off, or n for the next slide.")) followLink("next-slide");
  },
  previousRegion() {
    const index = state.queue.indexOf(state.selected);
    if (index !== 0 && state.queue.length) selectItem(state.queue.at(index < 0 ? -1 : index - 1));
  },
  async decide({ argument: label }) {
    if (state.tool === "drawing") return saveDrawing(label);
    const item = state.selected, index = state.queue.indexOf(item);
    if (!item) return showToast("Select a region first.");
    const advances = index >= 0 && !item.decision, name = getItemName(item);
    const event = await postEvent({ kind: "decision", label, ...getTarget(item) });
    if (!event) return;
    const next = advances && [...state.queue.slice(index), ...state.queue].find((other) => !other.decision);
    showToast(`${name}: ${LABEL_TITLES[label]}.${advances && !next ? " All decided: press s to sign off." : ""}`);
    if (next) selectItem(next);
    else if (!item.rank) selectItem(state.decisions.find(({ decision }) => decision.id === event.id), { focus: false });
  },
  async clearDecision() {
    if (state.selected?.decision) await postEvent({ kind: "decision", decision_id: state.selected.decision.id });
  },
  async undo() {
    const event = await postEvent({}, "/undo");
    if (event === null) showToast("You have nothing to undo on this slide.");
    if (!event) return;
    showToast(`Undone: ${LABEL_TITLES[event.label] ?? event.kind.replace("_", "-")}.`);
    const item = event.point && findItem(toMicrometres(event.point));
    if (item) selectItem(item);
  },
  async signOff({ previousAction }) {
    const { status, undecided_count: count } = state.review;
    if (status === "signed_off") return postEvent({ kind: "reopen" });
    const prompt = `Undecided flags: ${count}. They stay flagged. Press s again to sign off.`;
    if (count && !confirmAction("signOff", previousAction, prompt)) return;
    if (await postEvent({ kind: "sign_off" })) showToast("Signed off. Press ] for the next slide.");
  },
  async toggleTissueMap() {
    tissueLayer ??= await stage.addLayer("tissue", await getJson("/tiles/tissue"), 0);
    tissueLayer.setOpacity(state.showTissueMap ? 0 : 0.6);
    toggleOption("showTissueMap");
  },
  toggleOutlines: () => toggleOption("showOutlines"),
  toggleHeatMap: () => toggleOption("showHeatMap"),
  toggleUnflagged: () => toggleOption("showUnflagged"),
  toggleRuler: () => setTool("ruler"),
  toggleDrawing: () => setTool("drawing"),
  fitSlide: () => stage.fitSlide(),
  zoomIn: () => stage.zoomBy(1.6),
  zoomOut: () => stage.zoomBy(1 / 1.6),
};

function runAction({ action, argument }) {
  enqueueTask(() => {
    const previousAction = state.pendingAction;
    state.pendingAction = null;
    return state.review || /^(zoom|fit)/.test(action) ? ACTIONS[action]({ argument, previousAction }) : undefined;
  });
}

function bindControls() {
  const keys = {
    ArrowLeft: () => stage.panBy(-0.25, 0), ArrowRight: () => stage.panBy(0.25, 0),
    ArrowUp: () => stage.panBy(0, -0.25), ArrowDown: () => stage.panBy(0, 0.25), "=": ACTIONS.zoomIn,
    Escape: () => enqueueTask(() => state.tool ? setTool(null) : selectItem(null)),
    Backspace: () => state.toolPoints.pop() && overlay.draw(),
    c: () => form.elements.text.focus(),
  };
  // Leaving the slide waits for the pending writes, and is refused once if the last one failed.
  for (const [key, navigate] of Object.entries(SLIDE_KEYS)) {
    keys[key] = () => enqueueTask(() => hasWriteError ? hasWriteError = false : navigate());
  }
  for (const button of document.querySelectorAll("[data-action]")) {
    button.onclick = () => runAction(button.dataset);
    // A held key must not decide regions that nobody has seen.
    keys[button.dataset.key] = (event) => (!event.repeat || button.dataset.action.startsWith("zoom")) && runAction(button.dataset);
  }
  bindKeys(keys);
  const form = getElement("comment-form"), input = form.elements.text;
  input.onkeydown = (event) => { if (event.key === "Escape") input.blur(); };
  form.onsubmit = (event) => {
    event.preventDefault();
    const text = input.value;
    input.blur();
    enqueueTask(async () => {
      if (await postEvent({ kind: "comment", text, ...state.selected && getTarget(state.selected) })) form.reset();
    });
  };
}

function addToolPoint(point, isDrag) {
  const points = state.toolPoints;
  if (state.tool === "ruler") {
    state.toolPoints = isDrag || points.length === 1 ? [points[0], point] : [point];
    if (state.toolPoints.length === 2) showToast(`Ruler: ${formatLength(measureRuler(state.toolPoints))}`);
  } else if (!points.length || measureRuler([points.at(-1), point]) * stage.getView().scale >= MIN_POINT_SPACING_PX) {
    points.push(point);
  }
  overlay.draw();
}

function bindPointer() {
  let pressPoint = null;
  stage.viewer.addHandler("canvas-press", ({ position }) => pressPoint = stage.toSlidePoint(position));
  stage.viewer.addHandler("canvas-drag", (event) => {
    if (!state.tool) return;
    event.preventDefaultAction = true;
    if (pressPoint) {
      if (state.tool === "ruler") state.toolPoints = [];
      addToolPoint(pressPoint, false);
      pressPoint = null;
    }
    addToolPoint(stage.toSlidePoint(event.position), true);
  });
  stage.viewer.addHandler("canvas-click", ({ quick, position }) => {
    const point = stage.toSlidePoint(position);
    if (state.tool && pressPoint) addToolPoint(point, false);
    else if (!state.tool && quick && state.review) enqueueTask(() => selectItem(findItem(point), { focus: false }));
  });
  for (const name of ["canvas-double-click", "canvas-drag-end"]) {
    stage.viewer.addHandler(name, (event) => event.preventDefaultAction = Boolean(state.tool));
  }
}

bindControls();
bindPointer();
stage.viewer.addHandler("tile-load-failed", () => showToast("Part of the slide could not be loaded. Reload the page."));
enqueueTask(async () => {
  const layer = await stage.addLayer(config.layer, config.grid);
  stage.fitSlide(true);
  layer.whenFullyLoaded(() => performance.mark("first-view"));
  await stage.waitForTiles(); // Loading the regions would slow the first view down.
  const [{ regions, order }, review] = await Promise.all([getJson("/regions"), getJson("/review")]);
  state.order = order;
  state.regions = regions.map((region, index) => ({ rank: index + 1, region, shape: new Shape(region.outline, config.mpp) }));
  applyReview(review);
  const linkedItem = state.regions[location.hash.match(/^#region-(\d+)$/)?.[1] - 1];
  if (linkedItem) selectItem(linkedItem, { immediately: true });
  setInterval(() => document.hidden || pollReview(), POLL_INTERVAL_MS);
});
