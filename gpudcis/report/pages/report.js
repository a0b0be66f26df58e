// Points "Next slide" at the worklist, which knows the current order, and expands the region table for printing.
"use strict";
{
  // The name comes from the location, since a superseded result's directory has been renamed.
  const directory = new URL(".", location), root = new URL(".", getElement("worklist-link").href);
  getElement("next-slide").hash = `after=${directory.pathname.slice(root.pathname.length, -1)}`;
  const table = document.querySelector("#regions details");
  if (table && !table.open) watchPrinting((isPrinting) => table.open = isPrinting);
}
