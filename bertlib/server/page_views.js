// Replies as a person reads them. A view takes the reply and the fields' values, and gives elements.
// Users' text only ever becomes text nodes. The server's offsets count code points.

const SHOWN_BARS = 5;
const SHOWN_VALUES = 8;
const SHOWN_WORDS = 5;
const SHOWN_CHARACTERS = 300;
const LAID_OUT_CHARACTERS = 4000; // of a text in a list, which may have millions
const LEAST_SHARE = 0.1; // of the heaviest word's weight, for another word to be marked
const DEFAULT_THRESHOLD = 0.5;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function note(...children) {
  return element("p", { className: "note" }, ...children);
}

/** A user's text among other words, in its own direction of writing. */
function isolated(text) {
  return element("bdi", {}, text);
}

function folded(summary, ...children) {
  return element("details", {}, element("summary", {}, summary), ...children);
}

function counted(count, one, several = `${one}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : several}`;
}

function percent(probability) {
  if (probability > 0.9995) return ">99.9%";
  if (probability < 0.0005) return "<0.1%";
  return `${(100 * probability).toFixed(1)}%`;
}

function rounded(value, digits = 3) {
  const isLarge = Math.abs(value) >= 10 ** digits;
  return String(isLarge ? Math.round(value) : Number(value.toPrecision(digits)));
}

function shortened(text, length = SHOWN_CHARACTERS) {
  const characters = Array.from(text);
  return characters.length > length ? `${characters.slice(0, length).join("")}…` : text;
}

function bar(share) {
  const filled = element("div", {});
  filled.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  return element("div", { className: "bar" }, filled);
}

function tableRow(heading, middle, probability) {
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, isolated(shortened(heading))),
    element("td", {}, middle),
    element("td", { className: "number" }, percent(probability)),
  );
}

/** Bars for entries of `name`, `probability` and `isChosen`. All but the first few are folded. */
function bars(entries) {
  const rows = entries.map(({ name, probability, isChosen }) => {
    const row = tableRow(name, bar(probability), probability);
    row.classList.toggle("chosen", isChosen);
    return row;
  });
  const table = (own) => element("table", { className: "bars" }, ...own);
  const shown = Math.max(SHOWN_BARS, entries.findLastIndex((entry) => entry.isChosen) + 1);
  if (rows.length <= shown + 1) return [table(rows)];
  return [
    table(rows.slice(0, shown)),
    folded(`${rows.length - shown} more`, table(rows.slice(shown))),
  ];
}

function textBox(...children) {
  return element("div", { className: "text", dir: "auto", tabIndex: 0 }, ...children);
}

/** A text whose `spans`, in order, are each replaced by `mark(their text, span)`. */
function markedText(text, spans, mark = plainMark) {
  const characters = Array.from(text);
  const slice = (start, end) => characters.slice(start, end).join("");
  const box = textBox();
  let done = 0;
  for (const span of spans) {
    const start = Math.max(span.start, done);
    box.append(slice(done, start), mark(slice(start, span.end), span));
    done = Math.max(span.end, done);
  }
  box.append(slice(done));
  return box;
}

function plainMark(text) {
  return element("mark", {}, text);
}

/** Scrolls each box of text to its leading mark. The boxes must be on the page. */
function scrollToMarks(container) {
  for (const box of container.querySelectorAll(".text")) {
    const mark = box.querySelector("mark.heaviest") ?? box.querySelector("mark");
    const isBelow = mark && mark.offsetTop + mark.offsetHeight > box.clientHeight;
    if (isBelow) box.scrollTop = mark.offsetTop - box.clientHeight / 3;
  }
}

// Classifiers

function labelsView(ranking) {
  const isMultiLabel = SETUP.problemType === "multi_label";
  const thresholds = new Map(Object.entries(SETUP.model.thresholds ?? {}));
  const entries = ranking.map(({ label, score }, rank) => {
    const applies = score > Math.fround(thresholds.get(label) ?? DEFAULT_THRESHOLD);
    return { name: label, probability: score, isChosen: isMultiLabel ? applies : rank === 0 };
  });
  const chosen = entries.filter((entry) => entry.isChosen);
  const others = entries.filter((entry) => !entry.isChosen);
  const view = [labelsHeading(chosen.map((entry) => entry.name)), ...bars([...chosen, ...others])];
  if (isMultiLabel) {
    const threshold = thresholds.size ? "its own threshold" : percent(DEFAULT_THRESHOLD);
    view.push(note(`Each label is judged by itself, and applies above ${threshold}.`));
  }
  return view;
}

function labelsHeading(names) {
  if (!names.length) return element("h2", {}, "No label applies");
  return element("h2", {}, names.length > 1 ? "Labels: " : "Label: ", isolated(names.join(", ")));
}

function scoreView([{ score }]) {
  return [element("h2", {}, `Score: ${rounded(score, 4)}`)];
}

/** The reply of /explain. With several labels, each has its own words. */
function explanationView(result, ...texts) {
  if (IS_REGRESSION) return wordsView("the score", result.explanation, texts);
  if (!result.labels) return wordsView(`“${result.label}”`, result.explanation, texts);
  return result.labels.flatMap((label) => {
    const words = result.explanation.filter((word) => word.label === label);
    return wordsView(`“${label}”`, words, texts);
  });
}

function wordsView(verdict, words, texts) {
  const heading = element("h3", {}, "The words that decided ", isolated(verdict));
  const ranked = words.toSorted((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
  const most = Math.abs(ranked[0]?.weight ?? 0);
  if (!most) return [heading, note("No single word matters.")];
  const matters = (word) => Math.abs(word.weight) >= LEAST_SHARE * most;

  function mark(text, word) {
    const made = element("mark", { title: signed(word.weight) }, text);
    made.classList.toggle("against", word.weight < 0);
    made.classList.toggle("heaviest", word === ranked[0]);
    made.style.setProperty("--strength", `${10 + (40 * Math.abs(word.weight)) / most}%`);
    return made;
  }

  const heaviest = ranked
    .filter(matters)
    .slice(0, SHOWN_WORDS)
    .map((word) => {
      const weight = element("span", { className: "note" }, ` ${signed(word.weight)}`);
      return element("span", {}, isolated(shortened(word.word, 40)), weight);
    });
  const boxes = texts.filter(Boolean).map((text, part) => {
    return markedText(
      text,
      words.filter((word) => word.part === part && matters(word)),
      mark,
    );
  });
  const legend = IS_REGRESSION
    ? "Blue words raise the score, and dotted orange ones lower it."
    : "Blue words speak for the label, and dotted orange ones against it.";
  return [heading, element("p", { className: "words" }, ...heaviest), ...boxes, note(legend)];
}

function signed(weight) {
  return `${weight > 0 ? "+" : "−"}${rounded(Math.abs(weight), 2)}`;
}

// Ranked lists

/** A short text, or else the first lines of its `passage` or of itself, above the folded whole. */
function excerpt(text, passage = text) {
  const shown = element("p", { dir: "auto" }, shortened(passage, LAID_OUT_CHARACTERS));
  if (passage === text && text.length <= SHOWN_CHARACTERS) return [shown];
  shown.className = "clamped";
  const marked = passage === text ? [] : [placeOf(passage, text)];
  const whole = folded("The whole text", markedText(text, marked));
  whole.addEventListener("toggle", () => scrollToMarks(whole));
  return [shown, whole];
}

function placeOf(passage, text) {
  const start = Array.from(text.slice(0, text.indexOf(passage))).length;
  return { start, end: start + Array.from(passage).length };
}

function rankingView(ranking, texts, measure) {
  const items = ranking.map(({ index, score }) => {
    const caption = `${measure} ${score.toFixed(3)}`;
    const scoreLine = element("div", { className: "score note" }, bar(score), caption);
    return element("li", {}, ...excerpt(texts[index]), scoreLine);
  });
  return [element("h2", {}, "Best first"), element("ol", {}, ...items)];
}

function similarityView(cosines, text, others) {
  const ranking = cosines.map((score, index) => ({ index, score }));
  return rankingView(
    ranking.toSorted((a, b) => b.score - a.score),
    others,
    "cosine",
  );
}

function hitsView([hits]) {
  if (!hits.length) return [element("h2", {}, "No document was found")];
  const items = hits.map(({ id, score, text, passage }) => {
    const caption = note("Document ", isolated(id), `, score ${score.toFixed(3)}`);
    return element("li", {}, caption, ...excerpt(text, passage));
  });
  const heading = hits.length > 1 ? `The ${hits.length} best documents` : "The best document";
  return [element("h2", {}, heading), element("ol", {}, ...items)];
}

// Places in a text

function entitiesView([{ entities }], text) {
  if (!entities.length) return [element("h2", {}, "No entity was found"), textBox(text)];
  const labels = [...new Set(entities.map((entity) => entity.label))];

  function mark(own, { label }) {
    const made = plainMark(own);
    made.dataset.label = label;
    // Steps of the golden angle keep any number of hues apart.
    made.style.setProperty("--hue", 215 + 137.5 * labels.indexOf(label));
    return made;
  }

  const rows = entities.map((entity) =>
    tableRow(entity.text, isolated(entity.label), entity.probability),
  );
  const table = element("table", {}, ...rows);
  return [
    element("h2", {}, counted(entities.length, "entity", "entities")),
    markedText(text, entities, mark),
    rows.length > 2 * SHOWN_BARS ? folded("As a list", table) : table,
  ];
}

function answerView([found], question, context) {
  const confidence = note(`Probability: ${percent(found.probability)}`);
  if (!found.answer) return [element("h2", {}, "The context holds no answer"), confidence];
  return [
    element("h2", {}, isolated(shortened(found.answer))),
    confidence,
    markedText(context, [found]),
  ];
}

function masksView([{ masks }], text) {
  const likeliest = (own, mask) => plainMark(mask.candidates[0].token.trim().replace(/^##/, ""));
  const lists = masks.flatMap((mask, number) => {
    const entries = mask.candidates.map(({ token, probability }, rank) => {
      return { name: token, probability, isChosen: rank === 0 };
    });
    const heading = masks.length > 1 ? `Candidates for mask ${number + 1}` : "Candidates";
    return [element("h3", {}, heading), ...bars(entries)];
  });
  return [element("h2", {}, "The likeliest reading"), markedText(text, masks, likeliest), ...lists];
}

function continuationView([{ continuation }], text) {
  return [element("h2", {}, "The model writes"), textBox(text.trimEnd(), plainMark(continuation))];
}

// Others

function choiceView({ choice, index, probabilities }, question, choices) {
  const entries = choices.map((name, at) => ({
    name,
    probability: probabilities[at],
    isChosen: at === index,
  }));
  const ranked = entries.toSorted((a, b) => b.probability - a.probability);
  return [element("h2", {}, isolated(shortened(choice))), ...bars(ranked)];
}

function vectorView([vector]) {
  const values = vector.slice(0, SHOWN_VALUES).map((value) => value.toFixed(4));
  const more = vector.length > SHOWN_VALUES ? "\u00a0…" : "";
  return [
    element("h2", {}, `A vector of ${counted(vector.length, "value")}`),
    textBox(values.join(", ") + more),
    note("It is scaled to length 1. The raw response has all its values."),
  ];
}
