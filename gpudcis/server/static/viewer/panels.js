// Renders the side panels from main.js's state. An item is { shape, rank?, region?, decision? }.
import { createElement, getElement } from "../common.js";

const MAX_LISTED_ITEMS = 60;
export const LABEL_TITLES = { dcis: "DCIS", invasive: "Invasive", benign: "Benign", artefact: "Artefact" };
const STATUS_TITLES = { unreviewed: "Unreviewed", in_progress: "In progress", signed_off: "Signed off", new_flags: "New flags" };
const EVIDENCE_GROUPS = [
  [["nuclear_diameter_um", "Nuclear diameter, µm", 1], ["nuclear_diameter_sd_um", "Spread (SD), µm", 1]],
  [["necrosis_percent", "Central necrosis, % of area", 0]],
  [["lumen_count", "Lumens", 0], ["lumen_percent", "% of area", 0], ["lumen_diameter_um", "Diameter, µm", 0], ["lumen_roundness", "Roundness, 0 to 1", 2]],
];

const formatTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const formatNumber = (value) => String(Number(value.toPrecision(3)));
const createBadge = (className, text) => createElement("span", { className: `badge ${className}` }, text);
export const isFlagged = ({ region }) => Boolean(region && (region.dcis || region.invasive));
export const getItemName = (item) => item.rank ? `Region ${item.rank}` : item.decision.drawn ? "Drawn lesion" : "Earlier region";

export function renderPanels(state, config, selectItem) {
  renderPosition(state);
  renderRegionSummary(state, config);
  renderDecision(state);
  renderSlideStatus(state.review);
  renderRegionList(state, selectItem);
}

function renderPosition({ queue, selected, showUnflagged }) {
  const index = queue.indexOf(selected), noun = queue.length === 1 ? "region" : "regions";
  getElement("position").textContent = index >= 0 ? `${index + 1} of ${queue.length}`
    : queue.length ? `${queue.length} ${noun}` : showUnflagged ? "No regions" : "No flags";
}

function renderRegionSummary({ selected, tool, queue }, config) {
  const container = getElement("region-summary");
  if (!selected) {
    const hint = tool === "drawing" ? "Outline the lesion by dragging or clicking around it, then choose its label. Backspace removes the last point."
      : queue.length ? "Press n for the first region to review, or click any outline. Press d to draw a missed lesion."
      : "Look over the slide, and press d to draw a missed lesion. Press a to step through the regions that are not flagged.";
    return container.replaceChildren(createElement("p", { className: "muted" }, hint));
  }
  const { region } = selected;
  const header = createElement("header", {}, createElement("b", {}, getItemName(selected)));
  if (!region) {
    const note = selected.decision.drawn ? "Outlined by a reviewer." : "Decided on the outline of an earlier analysis.";
    return container.replaceChildren(header, createElement("p", { className: "muted" }, note));
  }
  if (region.dcis) header.append(createBadge("dcis", "DCIS flag"));
  if (region.invasive) header.append(createBadge("invasive", "Invasive flag"));
  if (!isFlagged(selected)) header.append(createBadge("", "Not flagged"));
  if (region.unusual) header.append(createBadge("warning", "Unusual"));
  const sizes = [`${formatNumber(region.area_mm2)} mm²`, `${formatNumber(region.extent_mm)} mm wide`];
  if (region.ink_distance_mm !== null) sizes.push(`${formatNumber(region.ink_distance_mm)} mm to ink`);
  container.replaceChildren(
    header,
    createScoreBar("dcis", "DCIS score", region.score, config.threshold),
    createScoreBar("invasive", "Invasive score", region.invasive_score, config.invasiveThreshold),
    createElement("p", { className: "muted" }, sizes.join(" · ")),
  );
}

function createScoreBar(className, title, score, threshold) {
  const bar = createElement("i", { title: `Threshold ${threshold}`, style: `--value: ${100 * score}%; --threshold: ${100 * (threshold ?? 1)}%` });
  return createElement("div", { className: `score ${className}` }, title, bar, createElement("b", {}, score.toFixed(2)));
}

function renderDecision({ selected, tool }) {
  const decision = selected?.decision;
  for (const button of document.querySelectorAll("[data-action=decide]")) {
    button.disabled = !selected && tool !== "drawing";
    button.ariaPressed = button.dataset.argument === decision?.label;
  }
  document.querySelector("[data-action=clearDecision]").disabled = !decision;
  const overruled = decision?.overruled.map(([author, label]) => `${author} chose ${LABEL_TITLES[label]}.`) ?? [];
  getElement("decision").replaceChildren(
    decision ? `${LABEL_TITLES[decision.label]}, by ${decision.author}, ${formatTime(decision.created_at)}.` : "",
    ...overruled.map((text) => createElement("span", { className: "notice", style: "display: block; margin-top: 6px" }, text)),
  );
}

function renderSlideStatus({ status, sign_off: signOff, undecided_count: undecidedCount, measures_html: measuresHtml }) {
  Object.assign(getElement("review-status"), { className: `status ${status}`, textContent: STATUS_TITLES[status] });
  getElement("sign-off-title").textContent = status === "signed_off" ? "Reopen" : "Sign off";
  getElement("sign-off-title").parentElement.classList.toggle("primary", status !== "signed_off");
  getElement("sign-off-note").textContent = [
    signOff && `Signed off by ${signOff.author}, ${formatTime(signOff.created_at)}${status === "new_flags" ? ", with another model or threshold" : ""}.`,
    undecidedCount && `Undecided flags (${undecidedCount}) count as the model has them.`,
  ].filter(Boolean).join(" ");
  // The server renders this fragment with autoescaping, and it holds numbers only.
  getElement("measures").innerHTML = measuresHtml;
}

function renderRegionList({ queue, selected }, selectItem) {
  const start = Math.max(0, Math.min(queue.indexOf(selected) - MAX_LISTED_ITEMS / 2, queue.length - MAX_LISTED_ITEMS));
  const rows = queue.slice(start, start + MAX_LISTED_ITEMS).map((item) => {
    const { region, decision } = item, flag = region?.dcis ? "dcis" : region?.invasive ? "invasive" : "";
    return createElement("li", {}, createElement("button", { onclick: () => selectItem(item), ariaCurrent: item === selected },
      createElement("span", { className: `swatch ${flag}` }, getItemName(item)),
      region && createElement("small", {}, Math.max(region.score, region.invasive_score).toFixed(2)),
      decision ? createBadge(decision.label, LABEL_TITLES[decision.label])
        : createElement("small", {}, flag ? "Undecided" : region.unusual ? "Unusual" : "Not flagged")));
  });
  const note = `${start + 1}–${start + rows.length} of ${queue.length}; n and p reach the others.`;
  getElement("region-list").replaceChildren(...rows, rows.length < queue.length ? createElement("li", { className: "muted" }, note) : "");
}

export function renderComments(comments, selected) {
  getElement("comments-title").textContent = selected ? "Comments on this region" : "Comments on this slide";
  getElement("comments").replaceChildren(...comments.map(({ author, created_at: createdAt, text, point }) =>
    createElement("li", {}, createElement("small", {}, `${author} · ${formatTime(createdAt)}${point && !selected ? " · on a region" : ""}`), text)));
}

// `evidence` is the server's response, null while it loads, or an Error.
export function renderEvidence(evidence) {
  const container = getElement("evidence"), heading = createElement("h2", {}, "Evidence");
  container.ariaBusy = !evidence;
  if (evidence && !evidence.region) {
    const cause = evidence.message ?? "the slide file cannot be read";
    return container.replaceChildren(heading, createElement("p", { className: "muted" }, `Not measured: ${cause}.`));
  }
  const createRow = ([key, title, decimals], index) => createElement("tr", { id: key },
    createElement("th", { className: index ? "indented" : "" }, title),
    ...[evidence?.region, evidence?.benign].map((values) => createElement("td", {}, values?.[key]?.toFixed(decimals) ?? "–")));
  const header = createElement("tr", {}, createElement("td", {}), createElement("th", {}, "Here"), createElement("th", {}, "Benign"));
  const reference = !evidence ? "" : evidence.benign
    ? `Benign is the median of ${evidence.benign_region_count} low-scoring regions of this slide. `
    : "This slide has too little benign epithelium to compare. ";
  container.replaceChildren(
    heading,
    createElement("table", { className: "values" }, createElement("thead", {}, header),
      ...EVIDENCE_GROUPS.map((rows) => createElement("tbody", {}, ...rows.map(createRow)))),
    createElement("p", { className: "muted" }, `${reference}Automatic estimates, not a grade; secretion counts as necrosis.`),
  );
}
