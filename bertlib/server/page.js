// The form: shows the chosen task's fields, checks them, sends them, and shows the outcome.

const byId = (id) => document.getElementById(id);
const INPUTS = [byId("first"), byId("second")];
const NEEDS_KEY = SETUP.model === null;
const BLANK = /^[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}\uFFFD]*$/u; // to a tokenizer

let latest = new AbortController(); // of the one request whose outcome may still be shown

/** The address names the task, so that Back, a reload and a bookmark all lead to its fields. */
function taskName() {
  const name = location.hash.slice(1);
  return SETUP.tasks.includes(name) ? name : SETUP.tasks[0];
}

function showTask() {
  const task = TASKS[taskName()];
  for (const link of byId("tasks").children) {
    link.ariaCurrent = link.hash === `#${taskName()}` ? "page" : null;
  }
  INPUTS.forEach((input, at) => showField(input, task.fields[at]));
  byId("purpose").textContent = task.purpose;
  byId("send").textContent = task.name;
  byId("insert-mask").hidden = !task.fields[0].needsMask;
  startOver();
}

function showField(input, field) {
  input.parentElement.hidden = !field;
  if (!field) return;
  const hint = element("span", { className: "note" }, field.hint ? ` (${field.hint})` : "");
  input.labels[0].replaceChildren(field.name, hint);
  input.rows = field.rows;
  input.placeholder = field.example ?? "";
}

/** Drops the request that is under way, and clears what the last one has left. */
function startOver() {
  latest.abort();
  latest = new AbortController();
  showStatus("");
  byId("outcome").replaceChildren();
  byId("exchange").hidden = true;
  byId("problem").hidden = true;
  for (const input of [...INPUTS, byId("key")]) {
    input.removeAttribute("aria-invalid");
    input.removeAttribute("aria-describedby");
  }
}

function showStatus(text, isWorking = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("working", isWorking);
  byId("outcome").ariaBusy = String(isWorking);
}

/** A field's text, or its lines, each with its `name` for messages. A fault is thrown as a Problem. */
function textsIn(field, input) {
  const fieldName = `“${field.name}”`;
  const text = input.value.toWellFormed();
  if (BLANK.test(text)) {
    if (field.isOptional) return [];
    const finding = text ? "holds only white space" : "is empty";
    throw new Problem(`${fieldName} ${finding}. Type or paste some text there.`, input);
  }
  if (field.needsMask && !text.includes(SETUP.mask)) {
    const advice = `Write it in place of a word, or press “Insert ${SETUP.mask}”.`;
    throw new Problem(`${fieldName} has no ${SETUP.mask}. ${advice}`, input);
  }
  if (!field.leastLines) return [{ text, name: fieldName, fieldName, input }];
  const lines = text
    .split("\n")
    .map((line, at) => ({ text: line, name: `Line ${at + 1} of ${fieldName}`, fieldName, input }))
    .filter((line) => !BLANK.test(line.text));
  if (lines.length < field.leastLines) {
    throw new Problem(
      `${fieldName} needs ${field.leastLines} or more. Write each on its own line.`,
      input,
    );
  }
  return lines;
}

/** A text is cut only once it has been refused whole, so that the page knows when to say so. */
async function send(mayCut) {
  startOver();
  const { signal } = latest;
  const task = TASKS[taskName()];
  try {
    await ask(task, false, signal).catch((error) => {
      if (error.canBeCut && (mayCut || SETUP.model?.auto_truncate)) return ask(task, true, signal);
      throw error;
    });
  } catch (error) {
    if (signal.aborted) return;
    const unreadable = new Problem("The reply cannot be read. Load the page anew, and try again.");
    showProblem(error instanceof Problem ? error : unreadable);
  }
}

async function ask(task, isCut, signal) {
  const texts = task.fields.map((field, at) => textsIn(field, INPUTS[at]));
  const values = task.fields.map((field, at) => {
    const own = texts[at].map(({ text }) => text);
    return field.leastLines ? own : own[0];
  });
  const body = task.body(...values);
  if (isCut || SETUP.model?.auto_truncate !== false) body.truncate = isCut;
  const key = byId("key").value.trim();

  showStatus("Working…", true);
  const start = performance.now();
  const reply = await call(task.route, body, key, signal);
  const milliseconds = Math.round(performance.now() - start);
  showExchange(task.route, body, reply);
  const isAdmitted = reply.response.ok || reply.response.status === 413;
  if (!SETUP.model && isAdmitted) await learnModel(key, signal);
  signal.throwIfAborted();
  if (!isAnswer(reply)) throw problemIn(reply, task, texts, byId("key"));
  if (!SETUP.model) throw new Problem("The server’s /info cannot be read. Try again.");

  byId("outcome").replaceChildren(...task.view(reply.json, ...values));
  if (isCut) {
    byId("outcome").firstChild.after(note("The text was cut. The model has read only what fits."));
  }
  showStatus(`Answered in ${milliseconds.toLocaleString("en")} ms`);
  scrollToMarks(byId("outcome"));
  if (task.isExplained) explain(body, values, key, signal);
  reveal(byId("result"));
}

/** Fetches the model's name and settings, which a server with a key leaves out of the page. */
async function learnModel(key, signal) {
  const reply = await call("/info", null, key, signal);
  if (!isAnswer(reply)) return;
  SETUP.model = reply.json;
  document.title = SETUP.model.model_id;
  byId("model").textContent = SETUP.model.model_id;
}

/** Adds the deciding words below the answer. If that request fails, the answer stays. */
async function explain(body, values, key, signal) {
  const place = element(
    "div",
    { id: "words" },
    element("p", { className: "note working" }, "Weighing the words…"),
  );
  byId("outcome").append(place);
  const reply = await call("/explain", body, key, signal).catch(() => null);
  if (reply && isAnswer(reply)) {
    place.replaceChildren(...explanationView(reply.json, ...values));
    scrollToMarks(place);
  } else {
    const cause = reply ? `status ${reply.response.status}` : "no reply";
    place.replaceChildren(
      note(`The words could not be weighed (${cause}). The answer above holds.`),
    );
  }
}

function showExchange(route, body, { response, text, json }) {
  const isLaidOut = json !== null && route !== "/embed"; // a vector would take a line for each value
  byId("request").textContent = curlCommand(route, body, NEEDS_KEY);
  byId("response").textContent = isLaidOut ? JSON.stringify(json, null, 2) : text;
  byId("response").previousElementSibling.textContent =
    `The raw response (status ${response.status})`;
  byId("exchange").hidden = false;
}

/** The sentence stands right below the field that it names, or else below the button. */
function showProblem({ message, input, canBeCut }) {
  showStatus("");
  if (input) {
    input.parentElement.hidden = false;
    input.setAttribute("aria-invalid", "true");
    input.setAttribute("aria-describedby", "problem-text");
    input.focus();
  }
  (input?.parentElement ?? byId("actions")).after(byId("problem"));
  byId("problem").hidden = false;
  byId("problem-text").textContent = message;
  byId("cut").hidden = !canBeCut;
  byId("problem").scrollIntoView({ block: "nearest" });
}

/** Scrolls to an element, unless it begins in the upper half of the window. */
function reveal(target) {
  const { top } = target.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) target.scrollIntoView({ block: "nearest" });
}

/** Enter sends a field of one line, and with Ctrl or Command any. An input method keeps its Enter. */
function sendOnEnter(event) {
  const isComposing = event.isComposing || event.keyCode === 229; // Safari gives only the latter
  if (event.key !== "Enter" || isComposing || event.shiftKey) return;
  if (event.ctrlKey || event.metaKey || event.target.rows === 1) {
    event.preventDefault();
    send(false);
  }
}

function insertMask() {
  const [input] = INPUTS;
  input.setRangeText(SETUP.mask, input.selectionStart, input.selectionEnd, "end");
  input.focus();
}

for (const name of SETUP.tasks) {
  byId("tasks").append(element("a", { href: `#${name}` }, TASKS[name].name));
}
byId("key").parentElement.hidden = !NEEDS_KEY;
byId("insert-mask").textContent = `Insert ${SETUP.mask}`;
byId("insert-mask").addEventListener("click", insertMask);
byId("cut").addEventListener("click", () => {
  byId("send").focus(); // since this button is about to be hidden
  send(true);
});
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  send(false);
});
for (const input of INPUTS) input.addEventListener("keydown", sendOnEnter);
addEventListener("hashchange", showTask);
showTask();
