"use strict";
// Tokens reach the page through textContent and append alone, so none is ever read as HTML.

const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const { levels, views } = JSON.parse(byId("data").textContent);
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

let view, cellSize;
let layer = 0, head = 0, row = 0, column = 0;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// `view.bytes` holds [layers, heads, queries, keys] as little-endian 16-bit numbers.
function probability(ofLayer, ofHead, query, key) {
  const at = 2 * (((ofLayer * view.heads + ofHead) * view.queries.length + query) * view.keys.length + key);
  return (view.bytes.charCodeAt(at) + 256 * view.bytes.charCodeAt(at + 1)) / levels;
}

// Where cells share a pixel, it shows the largest, so that a thin diagonal survives.
function paint(canvas, ofLayer, ofHead, mostPixels) {
  const rows = view.queries.length, columns = view.keys.length;
  const height = (canvas.height = Math.min(rows, mostPixels));
  const width = (canvas.width = Math.min(columns, mostPixels));
  const largest = new Float32Array(width * height);
  for (let query = 0; query < rows; query++) {
    const start = Math.floor((query * height) / rows) * width;
    for (let key = 0; key < columns; key++) {
      const at = start + Math.floor((key * width) / columns);
      largest[at] = Math.max(largest[at], probability(ofLayer, ofHead, query, key));
    }
  }
  const ink = getComputedStyle(byId("large")).color.match(/\d+/g).slice(0, 3).map(Number);
  const image = new ImageData(width, height);
  largest.forEach((value, at) => {
    image.data.set(ink, 4 * at);
    image.data[4 * at + 3] = 255 * Math.sqrt(value); // most values are small, and would not show
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function showView(chosen) {
  view = chosen;
  view.bytes ??= atob(view.values);
  views.forEach((each, at) => byId("views").children[at].setAttribute("aria-pressed", each === view));
  byId("description").textContent = view.description;
  buildOverview();

  cellSize = clamp(Math.floor(480 / Math.max(view.queries.length, view.keys.length)), 14, 36);
  byId("matrix").style.setProperty("--cell", `${cellSize}px`);
  byId("large").style.width = `${cellSize * view.keys.length}px`;
  byId("large").style.height = `${cellSize * view.queries.length}px`;
  for (const side of ["queries", "keys"]) {
    byId(side).replaceChildren(...view[side].map((token) => element("div", token)));
  }
  showHead(layer, head);
}

function buildOverview() {
  const overview = byId("overview"), size = clamp(Math.floor(480 / view.heads), 32, 96);
  overview.style.setProperty("--heads", view.heads);
  overview.style.setProperty("--thumb", `${size}px`);
  overview.replaceChildren(element("span", "Head"));
  for (let h = 0; h < view.heads; h++) overview.append(element("span", h));
  for (let l = 0; l < view.layers; l++) {
    overview.append(element("span", `Layer ${l}`));
    for (let h = 0; h < view.heads; h++) {
      const button = element("button", element("canvas"));
      button.title = `Layer ${l}, head ${h}`;
      button.setAttribute("role", "radio");
      button.addEventListener("click", () => showHead(l, h).focus());
      paint(button.firstChild, l, h, size);
      overview.append(button);
    }
  }
}

// Gives the head's button.
function showHead(newLayer, newHead) {
  layer = clamp(newLayer, 0, view.layers - 1);
  head = clamp(newHead, 0, view.heads - 1);
  const buttons = byId("overview").querySelectorAll("button");
  const chosen = buttons[layer * view.heads + head];
  for (const button of buttons) {
    button.setAttribute("aria-checked", button === chosen);
    button.tabIndex = button === chosen ? 0 : -1; // the whole grid is one stop for Tab
  }
  byId("chosen").textContent = chosen.title;
  paint(byId("large"), layer, head, Infinity);
  showCell(row, column);
  return chosen;
}

function showCell(newRow, newColumn) {
  row = clamp(newRow, 0, view.queries.length - 1);
  column = clamp(newColumn, 0, view.keys.length - 1);
  byId("cursor").style.top = `${row * cellSize}px`;
  byId("cursor").style.left = `${column * cellSize}px`;
  for (const label of document.querySelectorAll(".marked")) label.classList.remove("marked");
  byId("queries").children[row].classList.add("marked");
  byId("keys").children[column].classList.add("marked");

  const values = view.keys.map((_, key) => probability(layer, head, row, key));
  const highest = [...values.keys()].filter((key) => values[key]).sort((a, b) => values[b] - values[a]).slice(0, 3);
  const named = (tokens, at) => [element("bdi", tokens[at]), ` (${at})`];
  const entry = (key) => [...named(view.keys, key), `: ${values[key].toFixed(4)}`];
  const others = highest.flatMap((key, rank) => [rank ? ", " : "Highest in the row: ", ...entry(key)]);
  const main = element("strong", ...named(view.queries, row), " looks at ", ...entry(column));
  byId("readout").replaceChildren(main, element("br"), ...others);
}

function onArrows(id, move) {
  byId(id).addEventListener("keydown", (event) => {
    if (!(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(...MOVES[event.key].map((step) => step * (event.shiftKey ? 10 : 1)));
  });
}

onArrows("overview", (down, right) => showHead(layer + down, head + right).focus());
onArrows("matrix", (down, right) => {
  showCell(row + down, column + right);
  // The labels stay in place, and would cover a cell that is only just scrolled into view.
  const corner = byId("corner");
  byId("matrix").style.scrollPadding = `${corner.offsetHeight}px 0 0 ${corner.offsetWidth}px`;
  byId("cursor").scrollIntoView({ block: "nearest", inline: "nearest" });
});
for (const type of ["pointermove", "pointerdown"]) {
  byId("large").addEventListener(type, (event) => {
    showCell(Math.floor(event.offsetY / cellSize), Math.floor(event.offsetX / cellSize));
  });
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showView(view));

for (const each of views) {
  const button = element("button", each.name);
  button.addEventListener("click", () => showView(each));
  byId("views").append(button);
}
byId("views").hidden = views.length === 1;
showView(views[0]);
