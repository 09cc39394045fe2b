// The forms. A task names its fields, makes a request's body from their values, and shows the reply.
// A field with `leastLines` gives a list of its lines. `textsAt` tells which of the fields' texts a
// refusal means by "Text 3", unless it means all of them.

const SETUP = JSON.parse(document.body.dataset.setup);
const IS_REGRESSION = SETUP.problemType === "regression";

const TEXT = { name: "Text", rows: 5 };
const QUERY = { name: "Query", rows: 1 };
const QUESTION = { name: "Question", rows: 1 };
const TEXTS = { name: "Texts", hint: "one a line", rows: 6, leastLines: 1 };

function classifierFields() {
  if (SETUP.readsPairs === false) return [TEXT];
  const second = { name: "Second text", rows: 3 };
  if (SETUP.readsPairs) return [{ name: "First text", rows: 3 }, second];
  return [TEXT, { ...second, hint: "only for a model of pairs", rows: 2, isOptional: true }];
}

const TASKS = {
  classify: {
    name: IS_REGRESSION ? "Score" : "Classify",
    purpose: `See the ${IS_REGRESSION ? "score" : "labels"} that the model gives, and why.`,
    fields: classifierFields(),
    route: "/predict",
    body: (first, second) => ({ inputs: second ? [first, second] : first }),
    view: IS_REGRESSION ? scoreView : labelsView,
    isExplained: true,
  },
  rerank: {
    name: "Rank",
    purpose: "Put texts in the order of how well they suit a query.",
    fields: [QUERY, TEXTS],
    route: "/rerank",
    body: (query, texts) => ({ query, texts }),
    textsAt: ([query], lines, number) => [query, lines[number]],
    view: (ranking, query, texts) => rankingView(ranking, texts, "relevance"),
  },
  search: {
    name: "Search",
    purpose: "Find the documents of the index that suit a query best.",
    fields: [QUERY],
    route: "/search",
    body: (query) => ({ queries: query }),
    view: hitsView,
  },
  tag: {
    name: "Find entities",
    purpose: "See which names and other entities the model finds in a text.",
    fields: [TEXT],
    route: "/tag",
    body: (text) => ({ inputs: text }),
    view: entitiesView,
  },
  answer: {
    name: "Answer",
    purpose: "Ask a question. The model looks for its answer in the context.",
    fields: [QUESTION, { name: "Context", rows: 7 }],
    route: "/answer",
    body: (question, context) => ({ questions: question, contexts: context }),
    // A context is read in windows, so only a question can be cut.
    textsAt: ([question], [context], number, canBeCut) =>
      canBeCut ? [question] : [question, context],
    view: answerView,
  },
  choose: {
    name: "Choose",
    purpose: "Ask a question, and let the model choose among your answers.",
    fields: [QUESTION, { name: "Choices", hint: "one a line", rows: 5, leastLines: 2 }],
    route: "/choose",
    body: (question, choices) => ({ question, choices }),
    view: choiceView,
  },
  fill_mask: {
    name: "Fill in",
    purpose: `Write ${SETUP.mask} in place of a word, and the model guesses that word.`,
    fields: [{ ...TEXT, needsMask: true, example: `Paris is the ${SETUP.mask} of France.` }],
    route: "/fill_mask",
    body: (text) => ({ inputs: text }),
    view: masksView,
  },
  generate: {
    name: "Continue",
    purpose: "Begin a text, and the model writes on.",
    fields: [TEXT],
    route: "/generate",
    body: (text) => ({ inputs: text }),
    view: continuationView,
  },
  embed: {
    name: "Embed",
    purpose: "Turn a text into a vector.",
    fields: [TEXT],
    route: "/embed",
    body: (text) => ({ inputs: text }),
    view: vectorView,
  },
  compare: {
    name: "Compare",
    purpose: "See how close other texts are to one text, by the cosine of their vectors.",
    fields: [
      { ...TEXT, rows: 2 },
      { ...TEXTS, name: "Others" },
    ],
    route: "/similarity",
    body: (text, others) => ({ inputs: { source_sentence: text, sentences: others } }),
    textsAt: ([text], lines, number) => [lines[number] ?? text],
    view: similarityView,
  },
};
