"use strict";
const filter = document.getElementById("filter");

// A spare row is beyond its table's usual length, and shows only under one of its own classes.
function show() {
  for (const row of document.querySelectorAll("tr[data-classes]")) {
    const isOwn = row.dataset.classes.split(" ").includes(filter.value);
    row.hidden = filter.value ? !isOwn : "spare" in row.dataset;
  }
}

filter.addEventListener("change", show);
show();
