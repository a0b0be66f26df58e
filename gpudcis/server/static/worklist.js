// The server renders the worklist; this script reloads its `data-live` elements as filters and results change.
import { bindKeys, getElement, sendRequest, showError } from "./common.js";

const REFRESH_INTERVAL_MS = 5000;
const form = getElement("filters");
let latestRequest = 0, currentHtml = null;

async function refreshPage() {
  const request = ++latestRequest;
  try {
    const html = await (await sendRequest(location.href)).text();
    showError(null);
    if (request !== latestRequest || html === currentHtml) return;
    currentHtml = html;
    const page = new DOMParser().parseFromString(html, "text/html"), focusedId = document.activeElement.id;
    for (const node of page.querySelectorAll("[data-live]")) {
      if (!node.isEqualNode(getElement(node.id))) getElement(node.id).replaceWith(node);
    }
    if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });
  } catch (error) {
    showError(`This list is out of date: ${error.message}.`);
  }
}

function moveFocus(direction) {
  const links = [...document.querySelectorAll(".name a")];
  links[Math.max(0, links.indexOf(document.activeElement) + direction)]?.focus();
}

form.oninput = () => {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", query.size ? `/?${query}` : "/");
  refreshPage();
};
form.onsubmit = (event) => {
  event.preventDefault();
  moveFocus(1);
};
addEventListener("click", (event) => {
  if (!event.target.closest("a") && getSelection().isCollapsed) event.target.closest("tr.slide")?.querySelector("a").click();
});
bindKeys({ j: () => moveFocus(1), k: () => moveFocus(-1), "/": () => form.elements.search.focus() });
setInterval(() => document.hidden || refreshPage(), REFRESH_INTERVAL_MS);
