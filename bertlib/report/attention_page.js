"use strict";
// Tokens reach the page through textContent and append alone, so none is ever read as HTML.
// A view has two sides: "queries", the rows' tokens, look at "keys", the columns' tokens.

const byId = (id) => document.getElementById(id);
const { levels, views } = JSON.parse(byId("data").textContent);
const SIDES = ["queries", "keys"];
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

let view;
let layer = 0;
let head = 0;
// The chosen token, and the one on the other side if a cell was chosen.
let choice = { side: "queries", index: 0, partner: null };
const lastChosen = new Map(); // by a text's name, for views that share it

function clamp(value, count) {
  return Math.max(0, Math.min(value, count - 1));
}

function otherSide(side) {
  return side === "queries" ? "keys" : "queries";
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// ---- The numbers

// Adds to a view its values as bytes, and each side's tokens as one list.
function prepare(each) {
  each.bytes = atob(each.values);
  each.isSelfAttention = each.queries[0].name === each.keys[0].name;
  each.tokens = {};
  for (const side of SIDES) {
    each.tokens[side] = each[side].flatMap((text) => text.words.flat().map((label) => ({ label, text })));
  }
}

// `view.bytes` holds [layers, heads, queries, keys] as little-endian 16-bit numbers.
function probability(ofLayer, ofHead, query, key) {
  const { queries, keys } = view.tokens;
  const at = 2 * (((ofLayer * view.heads + ofHead) * queries.length + query) * keys.length + key);
  return (view.bytes.charCodeAt(at) + 256 * view.bytes.charCodeAt(at + 1)) / levels;
}

function cellWith(partner) {
  if (choice.side === "queries") return { row: choice.index, column: partner };
  return { row: partner, column: choice.index };
}

// The chosen token's row or column in the chosen head.
function chosenValues() {
  return view.tokens[otherSide(choice.side)].map((_, partner) => {
    const { row, column } = cellWith(partner);
    return probability(layer, head, row, column);
  });
}

function chosenCell() {
  const values = chosenValues();
  return cellWith(choice.partner ?? values.indexOf(Math.max(...values)));
}

// Where cells share a pixel, it shows the largest, so that a thin diagonal survives.
function paint(canvas, ofLayer, ofHead, mostPixels) {
  const rows = view.tokens.queries.length;
  const columns = view.tokens.keys.length;
  const height = Math.min(rows, mostPixels);
  const width = Math.min(columns, mostPixels);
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
  canvas.width = width;
  canvas.height = height;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// ---- Building a view

function radioButton(content, onChoice) {
  const button = element("button", "", content);
  button.setAttribute("role", "radio");
  button.addEventListener("click", onChoice);
  return button;
}

// In self-attention both sides are the same tokens, which are shown once.
function shownSide(side) {
  return view.isSelfAttention ? "queries" : side;
}

function tokenButtons(side) {
  return [...byId("texts").querySelectorAll(`[data-side="${shownSide(side)}"] button`)];
}

function buildTexts() {
  byId("texts").replaceChildren();
  for (const side of view.isSelfAttention ? ["queries"] : ["keys", "queries"]) {
    let count = 0;
    for (const text of view[side]) {
      const words = element("div", "words");
      words.dir = text.direction;
      words.setAttribute("role", "radiogroup");
      words.setAttribute("aria-label", text.name);
      for (const word of text.words) {
        const buttons = word.map((label) => tokenButton(label, side, count++));
        words.append(element("span", "word", ...buttons));
      }
      const block = element("div", "text", element("h3", "", text.name, element("span", "share")), words);
      block.dataset.side = side;
      byId("texts").append(block);
    }
  }
}

function tokenButton(label, side, index) {
  const button = radioButton(element("bdi", "", label), () => chooseToken(side, index));
  onArrows(button, (down, right) => {
    const forward = button.closest(".words").dir === "rtl" ? -right : right;
    chooseToken(side, index + down + forward);
    tokenButtons(side)[choice.index].focus();
  });
  return button;
}

function buildMatrix() {
  byId("matrix").style.setProperty("--rows", view.tokens.queries.length);
  byId("matrix").style.setProperty("--columns", view.tokens.keys.length);
  byId("dividers").replaceChildren();
  for (const side of SIDES) {
    const secondText = view[side][1];
    const labels = view.tokens[side].map(({ label, text }, index) => {
      const made = element("div", text === secondText ? "second" : "", element("bdi", "", label));
      made.title = label;
      made.addEventListener("click", () => chooseToken(side, index));
      return made;
    });
    byId(side).replaceChildren(...labels);
    if (secondText) {
      const divider = element("div", side);
      divider.style.setProperty("--at", view[side][0].words.flat().length);
      byId("dividers").append(divider);
    }
  }
}

function headButtons() {
  return [...byId("overview").querySelectorAll("button")];
}

function buildOverview() {
  const layers = [...Array(view.layers).keys()];
  const heads = [...Array(view.heads).keys()];
  byId("layer").replaceChildren(...layers.map((number) => new Option(number)));
  byId("head").replaceChildren(...heads.map((number) => new Option(number)));

  const overview = byId("overview");
  overview.style.setProperty("--heads", view.heads);
  overview.replaceChildren(element("span", ""), ...heads.map((number) => element("span", "", number)));
  for (const ofLayer of layers) {
    overview.append(element("span", "", ofLayer), ...heads.map((ofHead) => headButton(ofLayer, ofHead)));
  }
  paintOverview();
}

function headButton(ofLayer, ofHead) {
  const button = radioButton(element("canvas", ""), () => {
    chooseHead(ofLayer, ofHead);
    bringHeadIntoView();
  });
  button.title = `Layer ${ofLayer}, head ${ofHead}`;
  return button;
}

function paintOverview() {
  const buttons = headButtons();
  const pixels = Math.max(buttons[0].clientWidth, 16);
  buttons.forEach((button, at) => {
    paint(button.firstChild, Math.floor(at / view.heads), at % view.heads, pixels);
  });
}

// ---- Showing the choice

// A group is one stop for Tab, at the button of the number `current`.
function check(buttons, current, isChecked = true) {
  buttons.forEach((button, at) => {
    button.setAttribute("aria-checked", isChecked && at === current);
    button.tabIndex = at === current ? 0 : -1;
  });
}

function named(side, index) {
  const { label, text } = view.tokens[side][index];
  const hasTwoTexts = view[side].length > 1 || !view.isSelfAttention;
  const place = hasTwoTexts ? `${index}, ${text.name.toLowerCase()}` : index;
  return [element("bdi", "", label), " ", element("span", "place", `(${place})`)];
}

function showRanking(values) {
  const side = otherSide(choice.side);
  const verb = choice.side === "queries" ? " looks most at" : " is looked at most by";
  byId("question").replaceChildren(...named(choice.side, choice.index), verb);
  const ranked = [...values.keys()].filter((index) => values[index] > 0);
  ranked.sort((a, b) => values[b] - values[a]);
  const entries = ranked.slice(0, 3).map((index) => {
    const name = element("span", "name", ...named(side, index));
    name.addEventListener("click", () => chooseToken(shownSide(side), index));
    const bar = element("span", "bar");
    bar.style.setProperty("--value", values[index]);
    return element("li", "", name, bar, element("span", "value", values[index].toFixed(4)));
  });
  byId("highest").replaceChildren(...entries);
}

function showTexts(values) {
  const side = otherSide(choice.side);
  check(tokenButtons(side), lastChosenOn(side), false);
  check(tokenButtons(choice.side), choice.index);
  const highest = Math.max(...values);
  tokenButtons(choice.side).forEach((button) => shade(button, 0, highest));
  tokenButtons(side).forEach((button, index) => shade(button, values[index], highest));

  // Only a row sums to 1, and so has shares.
  const hasShares = view.keys.length > 1 && choice.side === "queries";
  byId("texts").querySelectorAll(".share").forEach((share, at) => {
    const own = values.filter((_, index) => view.tokens[side][index].text === view[side][at]);
    const sum = own.reduce((total, value) => total + value, 0);
    share.textContent = hasShares ? ` gets ${Math.round(100 * sum)}% of the attention` : "";
  });
}

// The highest gets the full shade, or in a long text hardly any would show.
function shade(button, value, highest) {
  button.style.setProperty("--shade", value ? Math.sqrt(value / highest).toFixed(3) : 0);
  button.title = value ? value.toFixed(4) : "";
}

function markOnly(className, ...labels) {
  for (const label of byId("matrix").querySelectorAll(`.${className}`)) label.classList.remove(className);
  for (const label of labels) label.classList.add(className);
}

function showMatrix() {
  const cell = chosenCell();
  byId("band").className = choice.side;
  byId("band").style.setProperty("--at", choice.index);
  byId("cursor").style.setProperty("--row", cell.row);
  byId("cursor").style.setProperty("--column", cell.column);
  markOnly("marked", byId(choice.side).children[choice.index]);
  showCell(cell);
}

function showCell({ row, column }) {
  markOnly("pointed", byId("queries").children[row], byId("keys").children[column]);
  const value = element("strong", "", probability(layer, head, row, column).toFixed(4));
  byId("readout").replaceChildren(value, ": ", ...named("queries", row), " looks at ", ...named("keys", column));
}

function showChoice() {
  const values = chosenValues();
  showRanking(values);
  showTexts(values);
  showMatrix();
  const button = tokenButtons(choice.side)[choice.index];
  scrollWithin(button.closest(".words"), button, 0, 0);
  scrollWithin(byId("matrix"), byId("cursor"), byId("corner").offsetWidth, byId("corner").offsetHeight);
}

// Unlike scrollIntoView, it leaves the page where it is. Labels may cover the box's left and top.
function scrollWithin(box, target, coveredLeft, coveredTop) {
  const outer = box.getBoundingClientRect();
  const inner = target.getBoundingClientRect();
  box.scrollLeft += shiftIntoView(inner.left - outer.left, inner.width, coveredLeft, box.clientWidth);
  box.scrollTop += shiftIntoView(inner.top - outer.top, inner.height, coveredTop, box.clientHeight);
}

// What lies outside the stretch from `start` to `end` is moved to its middle.
function shiftIntoView(position, size, start, end) {
  const isInView = position >= start - 1 && position + size <= end + 1;
  return isInView ? 0 : position + size / 2 - (start + end) / 2;
}

// On a narrow screen the overview lies below the head that it chooses.
function bringHeadIntoView() {
  if (byId("all").offsetLeft > byId("one").offsetLeft) return;
  byId("one").scrollIntoView();
  byId("matrix").scrollIntoView({ block: "nearest" });
  byId("matrix").focus({ preventScroll: true });
}

// ---- Choosing

function lastChosenOn(side) {
  const index = lastChosen.get(view[side][0].name) ?? 1; // the first token is mostly [CLS]
  return clamp(index, view.tokens[side].length);
}

function chooseToken(side, index, partner = null) {
  choice = { side, index: clamp(index, view.tokens[side].length), partner };
  lastChosen.set(view[side][0].name, choice.index);
  showChoice();
}

function chooseCell({ row, column }) {
  chooseToken("queries", row, clamp(column, view.tokens.keys.length));
}

function chooseHead(newLayer, newHead) {
  layer = clamp(newLayer, view.layers);
  head = clamp(newHead, view.heads);
  byId("layer").value = layer;
  byId("head").value = head;
  byId("chosen").textContent = `Layer ${layer}, head ${head}`;
  check(headButtons(), layer * view.heads + head);
  paint(byId("large"), layer, head, Infinity);
  showChoice();
}

function chooseView(chosen) {
  const chosenText = view?.[choice.side][0].name;
  view = chosen;
  const side = shownSide(view.keys[0].name === chosenText ? "keys" : "queries");
  choice = { side, index: lastChosenOn(side), partner: null };
  views.forEach((each, at) => byId("views").children[at].setAttribute("aria-pressed", each === view));
  byId("description").textContent = view.description;
  buildTexts();
  buildMatrix();
  buildOverview();
  chooseHead(layer, head);
}

// ---- Mouse, touch and keyboard

// With Shift, an arrow takes ten steps.
function onArrows(target, move) {
  target.addEventListener("keydown", (event) => {
    if (!(event.key in MOVES) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const [down, right] = MOVES[event.key];
    const steps = event.shiftKey ? 10 : 1;
    move(down * steps, right * steps);
  });
}

function cellUnder(event) {
  const box = byId("large").getBoundingClientRect();
  const rows = view.tokens.queries.length;
  const columns = view.tokens.keys.length;
  return {
    row: clamp(Math.floor((rows * (event.clientY - box.top)) / box.height), rows),
    column: clamp(Math.floor((columns * (event.clientX - box.left)) / box.width), columns),
  };
}

function focusChosenHead() {
  headButtons()[layer * view.heads + head].focus();
}

function listen() {
  byId("layer").addEventListener("change", (event) => chooseHead(Number(event.target.value), head));
  byId("head").addEventListener("change", (event) => chooseHead(layer, Number(event.target.value)));
  byId("to-overview").addEventListener("click", () => {
    byId("all").scrollIntoView();
    focusChosenHead();
  });
  onArrows(byId("overview"), (down, right) => {
    chooseHead(layer + down, head + right);
    focusChosenHead();
  });
  onArrows(byId("matrix"), (down, right) => {
    const { row, column } = chosenCell();
    chooseCell({ row: row + down, column: column + right });
    byId("matrix").scrollIntoView({ block: "nearest" });
  });
  // Pointing only reads a value. It takes a click to change the choice.
  byId("large").addEventListener("pointermove", (event) => showCell(cellUnder(event)));
  byId("large").addEventListener("pointerleave", () => showCell(chosenCell()));
  byId("large").addEventListener("click", (event) => chooseCell(cellUnder(event)));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    paintOverview();
    paint(byId("large"), layer, head, Infinity);
  });
}

for (const each of views) {
  prepare(each);
  const button = element("button", "", each.name);
  button.addEventListener("click", () => chooseView(each));
  byId("views").append(button);
}
byId("views").hidden = views.length === 1;
listen();
chooseView(views[0]);
