// Shared by the report and the worklist.
"use strict";
const getElement = (id) => document.getElementById(id);

// Calls `listener(isPrinting)` now and at each change. Browsers differ in which of the two signals they send.
function watchPrinting(listener) {
  const query = matchMedia("print");
  addEventListener("beforeprint", () => listener(true));
  addEventListener("afterprint", () => listener(false));
  query.addEventListener("change", () => listener(query.matches));
  if (query.matches) listener(true);
}
