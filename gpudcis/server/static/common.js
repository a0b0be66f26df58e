// Helpers shared by the pages.
export const getElement = (id) => document.getElementById(id);

// String children become text nodes, never markup; false and null children are skipped.
export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== false && child != null));
  return node;
}

// Sends `body` as a JSON POST if it is given, else a GET. Throws an Error with the server's message on failure.
export async function sendRequest(url, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, options).catch(() => { throw new Error("the server cannot be reached"); });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(detail ?? `the server answered with status ${response.status}`);
}

export function showError(message) {
  Object.assign(getElement("connection"), { hidden: !message, textContent: message ?? "" });
}

// Calls `handlers[event.key]` for a key pressed outside a text field. AltGr, which types brackets, is not a modifier.
export function bindKeys(handlers) {
  addEventListener("keydown", (event) => {
    const hasModifier = event.metaKey || (event.ctrlKey && !event.altKey) || (event.altKey && /^[\dA-Za-z]/.test(event.key));
    const handler = handlers[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!handler || hasModifier || event.target.matches("input:not([type=checkbox])")) return;
    event.preventDefault();
    handler(event);
  });
}

export const followLink = (id) => location.assign(getElement(id).href);

export const SLIDE_KEYS = {
  "]": () => followLink("next-slide"), "[": () => followLink("previous-slide"), w: () => followLink("worklist-link"),
};
