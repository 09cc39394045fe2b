"use strict";
const byId = (id) => document.getElementById(id);

// For each route: the names of its fields, and its body.
const FORMS = {
  "/embed": ["Text", "", (text) => ({ inputs: text })],
  "/v1/embeddings": ["Text", "", (text) => ({ input: text })],
  "/predict": ["Text", "Second text, for a pair", (a, b) => ({ inputs: b ? [a, b] : a })],
  "/rerank": ["Query", "Texts, one a line", (query, texts) => ({ query, texts: texts.split("\n").filter(Boolean), return_text: true })],
  "/tag": ["Text", "", (text) => ({ inputs: text })],
  "/fill_mask": ["Text, with the model's mask token, such as [MASK]", "", (text) => ({ inputs: text })],
  "/answer": ["Question", "Context", (questions, contexts) => ({ questions, contexts })],
  "/choose": ["Question", "Choices, one a line", (question, choices) => ({ question, choices: choices.split("\n").filter(Boolean) })],
  "/search": ["Query", "", (text) => ({ queries: text })],
};

function showFields() {
  const [first, second] = FORMS[byId("route").value];
  byId("first-name").textContent = first;
  byId("second-name").textContent = second;
  byId("second-field").hidden = !second;
}

async function send(event) {
  event.preventDefault();
  const route = byId("route").value, start = performance.now();
  const body = JSON.stringify(FORMS[route][2](byId("first").value, byId("second").value));
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${byId("key").value}` };
  byId("request").textContent = `POST ${route} ${body}`;
  byId("status").textContent = byId("answer").textContent = "";
  try {
    const response = await fetch(`.${route}`, { method: "POST", headers, body }); // also under a proxy's prefix
    byId("answer").textContent = JSON.stringify(await response.json(), null, route.includes("embed") ? 0 : 2);
    byId("status").textContent = `${response.status} in ${Math.round(performance.now() - start)} ms`;
  } catch (error) {
    byId("status").textContent = `No answer: ${error.message}`;
  }
}

byId("route").addEventListener("change", showFields);
byId("form").addEventListener("submit", send);
showFields();
