// The worklist. Only one page of rows is in the document at a time, so its length does not slow it.
"use strict";
const PAGE_ROWS = 100;
const FILTERS = {
  all: { title: "All slides", matches: () => true },
  failed: { title: "Failed", badge: "Failed", matches: (row) => row.status === "failed" },
  empty: { title: "No tissue", badge: "No tissue", matches: (row) => row.status === "no_tissue" },
  dcis: { title: "Flagged for DCIS", badge: "DCIS", matches: (row) => row.flagged },
  invasive: { title: "Flagged as invasive", badge: "Invasive", matches: (row) => row.invasive_flagged },
  warned: { title: "With warnings", matches: (row) => row.warnings?.length > 0 },
  unflagged: {
    title: "Not flagged", badge: "Not flagged",
    matches: (row) => row.status === "ok" && !row.flagged && !row.invasive_flagged && row.roi_mm2 === null,
  },
  partial: { title: "Region of interest only", badge: "Part of slide", matches: (row) => row.roi_mm2 !== null },
};
const TEXT_COLUMNS = { priority: "Finding", slide: "Slide", patient: "Patient", case: "Case", variant: "Model" };
const NUMBER_COLUMNS = {
  score: ["DCIS score", 3], invasive_score: ["Invasive score", 3], flagged_regions: ["DCIS regions", 0],
  flagged_mm2: ["DCIS area, mm²", 2], flagged_extent_mm: ["DCIS extent, mm", 2], ink_distance_mm: ["To ink, mm", 2],
  tissue_mm2: ["Tissue, mm²", 1], excluded_total_mm2: ["Excluded, mm²", 2],
};

const columns = JSON.parse(getElement("slides").textContent);
const rows = columns.slide.map((_, priority) => {
  const row = { priority };
  for (const key in columns) row[key] = columns[key][priority];
  row.text = [row.slide, row.patient, row.case, row.error, ...row.warnings ?? []].join("\n").toLowerCase();
  row.variant = row.status === "ok"
    ? `${row.model_digest?.slice(0, 8) ?? "unknown"}, thresholds ${row.threshold} and ${row.invasive_threshold}` : null;
  return row;
});
const anyPatient = rows.some((row) => row.patient);
const variantCount = new Set(rows.map((row) => row.variant).filter(Boolean)).size;
if (!anyPatient) delete TEXT_COLUMNS.patient;
if (!rows.some((row) => row.case)) delete TEXT_COLUMNS.case;
if (variantCount < 2) delete TEXT_COLUMNS.variant;
let isPrinting = false;
const columnKeys = [...Object.keys(TEXT_COLUMNS), ...Object.keys(NUMBER_COLUMNS)];
const collator = new Intl.Collator(undefined, { numeric: true });
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Kept in the history, so that a reload or a return from a report shows the same rows.
const state = { filter: "all", search: "", group: false, sort: "priority", descending: false, page: 0, ...history.state };

// Children that are strings become text, never markup.
function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function renderBadges(group, withCounts) {
  return Object.entries(FILTERS).flatMap(([filter, { badge, matches }]) => {
    const count = badge ? group.filter(matches).length : 0;
    return count ? createElement("span", { className: `badge ${filter}` }, withCounts ? `${badge}: ${count}` : badge) : [];
  });
}

function formatNumber(value, decimals) {
  if (value === null) return "–";
  const minValue = 10 ** -decimals;
  return value > 0 && value < minValue ? `< ${minValue.toFixed(decimals)}` : value.toFixed(decimals);
}

function renderSlideRow(row) {
  // A row without a format has no result of its own, and so no report.
  const link = row.format === null ? row.slide : createElement("a", { href: `./${row.link}/report.html` }, row.slide);
  const warnings = (row.warnings ?? []).map((text) => createElement("small", {}, `! ${text}`));
  if (row.superseded_by) warnings.unshift(createElement("small", {}, `Superseded: ${row.superseded_by} is now another slide`));
  const values = row.status === "ok"
    ? Object.entries(NUMBER_COLUMNS).map(([key, [, decimals]]) =>
      createElement("td", { className: "number" }, formatNumber(row[key], decimals)))
    : [createElement("td", { colSpan: Object.keys(NUMBER_COLUMNS).length }, row.error ?? "Nothing was scored: check the scan.")];
  return createElement("tr", { className: { failed: "failed", no_tissue: "empty" }[row.status] ?? "" },
    createElement("td", {}, ...renderBadges([row])), createElement("td", {}, link, ...warnings),
    ...Object.keys(TEXT_COLUMNS).slice(2).map((key) => createElement("td", {}, row[key] ?? "")), ...values);
}

// It counts all of the patient's slides, so that a filter cannot make a patient look clean.
function renderPatientRow(patient) {
  const group = rows.filter((row) => row.patient === patient);
  const title = `${patient ? `Patient ${patient}` : "No patient given"} · ${formatCount(group.length, "slide")}`;
  return createElement("tr", { className: "patient" },
    createElement("th", { colSpan: columnKeys.length, scope: "rowgroup" }, title, ...renderBadges(group, true)));
}

// Rows without a value go last in both directions.
function compareRows(a, b) {
  const [first, second] = [a[state.sort], b[state.sort]];
  if (first === null || second === null) return (first === null) - (second === null);
  return (typeof first === "string" ? collator.compare(first, second) : first - second) * (state.descending ? -1 : 1);
}

function getVisibleRows() {
  const search = state.search.trim().toLowerCase();
  const visibleRows = rows.filter((row) => FILTERS[state.filter].matches(row) && row.text.includes(search)).sort(compareRows);
  if (!state.group) return visibleRows;
  const groups = new Map(visibleRows.map((row) => [row.patient, []]));
  for (const row of visibleRows) groups.get(row.patient).push(row);
  return [...groups.values()].flat();
}

function updateView(changes) {
  Object.assign(state, { page: 0 }, changes);
  const visibleRows = getVisibleRows(), lastPage = Math.max(0, Math.ceil(visibleRows.length / PAGE_ROWS) - 1);
  state.page = Math.min(state.page, lastPage);
  const start = state.page * PAGE_ROWS, page = isPrinting ? visibleRows : visibleRows.slice(start, start + PAGE_ROWS);
  document.querySelector("tbody").replaceChildren(...page.flatMap((row, index) =>
    state.group && row.patient !== page[index - 1]?.patient ? [renderPatientRow(row.patient), renderSlideRow(row)] : renderSlideRow(row)));
  getElement("count").textContent = (lastPage && !isPrinting ? `${start + 1}–${start + page.length} of ` : "") + formatCount(visibleRows.length, "slide")
    + (isPrinting && visibleRows.length < rows.length ? `, filtered from ${rows.length}` : "");
  getElement("previous").disabled = state.page === 0;
  getElement("next").disabled = getElement("more").hidden = state.page === lastPage;
  for (const button of getElement("filters").children) button.setAttribute("aria-pressed", button.value === state.filter);
  for (const key of columnKeys) {
    if (key === state.sort) getElement(`by-${key}`).setAttribute("aria-sort", state.descending ? "descending" : "ascending");
    else getElement(`by-${key}`).removeAttribute("aria-sort");
  }
  history.replaceState(state, "");
}

getElement("filters").append(...Object.entries(FILTERS).map(([filter, { title, matches }]) => {
  const count = rows.filter(matches).length;
  return createElement("button", { className: `${filter} ${count ? "some" : ""}`, value: filter, hidden: filter === "partial" && !count, onclick: () => updateView({ filter }) },
    createElement("strong", {}, count.toLocaleString("en")), title);
}));
document.querySelector("thead tr").append(...columnKeys.map((sort) => {
  const numeric = sort in NUMBER_COLUMNS;
  const onclick = () => updateView({ sort, descending: sort === state.sort ? !state.descending : numeric });
  return createElement("th", { id: `by-${sort}`, className: numeric ? "number" : "" },
    createElement("button", { onclick }, TEXT_COLUMNS[sort] ?? NUMBER_COLUMNS[sort][0]));
}));
const unscored = rows.filter((row) => row.status !== "ok").length;
getElement("unscored").hidden = !unscored;
getElement("unscored").textContent = `${formatCount(unscored, "slide")} without a result (failed, or no tissue found): nothing has been ruled out there.`;
getElement("mixed").hidden = variantCount < 2;
getElement("mixed").textContent = `These results come from ${variantCount} combinations of model and thresholds. Compare scores and flags only within one; see the Model column.`;
Object.assign(getElement("search"), { value: state.search, oninput: (event) => updateView({ search: event.target.value }) });
Object.assign(getElement("group"), { checked: state.group, onchange: (event) => updateView({ group: event.target.checked }) });
getElement("group").parentElement.hidden = !anyPatient;
getElement("previous").onclick = () => updateView({ page: state.page - 1 });
getElement("next").onclick = getElement("more").onclick = () => {
  updateView({ page: state.page + 1 });
  scrollTo(0, 0);
};
updateView({ page: state.page });
watchPrinting((value) => {
  isPrinting = value;
  updateView({ page: state.page });
});

// A report's "Next slide" link is index.html#after=<its directory>. Escapes are compared as bytes.
if (location.hash.startsWith("#after=")) {
  const name = unescape(location.hash.slice("#after=".length));
  const index = rows.findIndex((row) => unescape(row.link) === name);
  const next = index >= 0 && rows.slice(index + 1).find((row) => row.format !== null);
  if (next) location.replace(`./${next.link}/report.html`);
}
