"use strict";

const ALL = "all"; // the key that every row has
const FIRST_OF_A_CHOICE = 100;
const MORE_ROWS = 500;

function byId(id) {
  return document.getElementById(id);
}

function dataOf(element) {
  return JSON.parse(element.querySelector("script").textContent);
}

function make(name, ...children) {
  const element = document.createElement(name);
  element.append(...children);
  return element;
}

function counted(count, noun) {
  const number = count.toLocaleString("en");
  return noun ? `${number} ${noun}${count === 1 ? "" : "s"}` : number;
}

/** A table that shows some of the rows with the chosen key, and says how many there are. */
class List {
  constructor(element) {
    const { first, totals } = dataOf(element);
    this.first = first;
    this.totals = totals;
    this.table = element.querySelector("table");
    this.rows = [...this.table.tBodies[0].rows];
    this.button = element.querySelector("button");
    [this.count, this.shortage] = element.querySelector(".count").children;
    this.button.addEventListener("click", () => this.showMore());
    this.choose(ALL);
  }

  choose(key) {
    const hasKey = (row) => row.dataset.keys.split(" ").includes(key);
    this.matching = key === ALL ? this.rows : this.rows.filter(hasKey);
    this.total = this.totals[key] ?? 0;
    const showsErrors = key !== ALL && this.table.classList.contains("errors");
    this.show(showsErrors ? FIRST_OF_A_CHOICE : this.first);
  }

  show(most) {
    const shown = new Set(this.matching.slice(0, most));
    for (const row of this.rows) row.toggleAttribute("hidden", !shown.has(row));
    this.shown = shown.size;
    this.table.hidden = !shown.size;
    this.count.textContent = this.total
      ? `Showing ${counted(shown.size)} of ${counted(this.total)}.`
      : "None.";
    this.shortage.hidden = this.matching.length === this.total;
    this.shortage.querySelector("b").textContent = counted(this.matching.length);
    const rest = this.matching.length - shown.size;
    this.button.hidden = !rest;
    this.button.textContent = `Show ${counted(Math.min(rest, MORE_ROWS))} more`;
  }

  showMore() {
    const next = this.matching[this.shown];
    this.show(this.shown + MORE_ROWS);
    next.tabIndex = -1; // the keyboard goes on from here, since the button moves or is gone
    next.focus({ preventScroll: true });
  }
}

function classRow(key) {
  return byId("classes").querySelector(`a[data-key="${key}"]`).closest("tr");
}

/** The class's own row of the table of classes, under that table's headings. */
function classScores(key) {
  const row = classRow(key).cloneNode(true);
  row.hidden = false;
  const source = byId("classes").querySelector("table");
  const table = make("table", source.tHead.cloneNode(true), make("tbody", row));
  table.className = source.className;
  return table;
}

function errorCounts(lists) {
  const suspects = lists.get("suspects")?.total ?? 0;
  const failures = lists.get("errors")?.total ?? 0;
  if (!suspects && !failures) return "No errors.";
  return `${counted(suspects + failures, "error")}, with ${counted(suspects, "suspect label")}.`;
}

function pairName(key) {
  const [actual, predicted] = key.split("-").map((own) => classRow(own).cells[0].textContent);
  return `\u2068${actual}\u2069 taken for \u2068${predicted}\u2069`; // each in its own direction
}

/** Lets the menu, and a click on a class or a pair, choose what the lists below the menu show. */
function startChoice(lists) {
  const menu = byId("filter");
  const pairOption = new Option();

  function choose(key) {
    pairOption.remove();
    const isPair = key.includes("-");
    if (isPair) {
      pairOption.value = key;
      pairOption.text = pairName(key);
      menu.add(pairOption, 1);
    }
    menu.value = key;
    byId("clear").hidden = key === ALL;
    for (const [name, list] of lists) {
      if (name !== "classes") list.choose(key);
    }
    const chosen = byId("chosen");
    chosen.replaceChildren();
    if (key !== ALL) {
      chosen.append(isPair ? make("h3", pairName(key)) : classScores(key));
      chosen.append(make("p", errorCounts(lists)));
    }
    byId("choice").scrollIntoView();
  }

  menu.addEventListener("change", () => choose(menu.value));
  byId("clear").addEventListener("click", () => {
    choose(ALL);
    menu.focus();
  });
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-key]");
    if (link) {
      choose(link.dataset.key);
    } else if (getSelection().isCollapsed) {
      event.target.closest("tr")?.querySelector("a[data-key]")?.click();
    }
  });
}

/** A group is a level of confidence, its answers, and the right ones among them. */
function tally(groups) {
  const sums = { answers: 0, right: 0 };
  for (const [, answers, right] of groups) {
    sums.answers += answers;
    sums.right += right;
  }
  return sums;
}

function describeThreshold(threshold, { scale, groups, actualEntities }) {
  const level = Math.round(threshold * scale);
  const all = tally(groups);
  const kept = tally(groups.filter(([own]) => own > level));
  const above = `Above ${level / scale},`;
  if (!kept.answers) return `${above} nothing remains.`;

  const isTagger = actualEntities !== null;
  const measure = isTagger ? "precision" : "accuracy";
  const share = ((100 * kept.answers) / all.answers).toFixed(1);
  const sentences = [
    `${above} ${counted(kept.answers)} of ${counted(all.answers)} remain (${share}%).`,
    `Their ${measure} is ${(kept.right / kept.answers).toFixed(3)},`,
    `with ${counted(kept.answers - kept.right)} wrong.`,
  ];
  if (actualEntities) sentences.push(`Recall is ${(kept.right / actualEntities).toFixed(3)}.`);
  const dropped = all.answers - kept.answers;
  if (dropped) {
    const lost = counted(all.right - kept.right, "right answer");
    sentences.push(`That leaves out ${counted(dropped)}, with ${lost}.`);
  }
  return sentences.join(" ");
}

function startThresholds() {
  const data = dataOf(byId("thresholds"));
  const field = byId("threshold");
  const slider = byId("slider");

  function update() {
    const threshold = field.valueAsNumber;
    const isValid = threshold >= 0 && threshold <= 1;
    if (isValid) slider.value = threshold;
    byId("remaining").textContent = isValid
      ? describeThreshold(threshold, data)
      : "Give a threshold from 0 to 1.";
  }

  field.addEventListener("input", update);
  slider.addEventListener("input", () => {
    field.value = slider.value;
    update();
  });
  update();
}

function start() {
  const lists = new Map();
  for (const section of document.querySelectorAll("section")) {
    const link = make("a", section.querySelector("h2").textContent);
    link.href = `#${section.id}`;
    document.querySelector("nav").append(link);
    const list = section.querySelector(".list");
    if (list) lists.set(section.id, new List(list));
  }
  if (byId("filter")) startChoice(lists);
  if (byId("threshold")) startThresholds();
}

start();
