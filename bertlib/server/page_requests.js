// Requests to the server, and its refusals in the words of the page.

// The page lies at the server's root, which a proxy may have put under a prefix. The address is
// built from its parts, because fetch refuses one that holds a user's name and password.
const ROOT = location.origin + location.pathname.replace(/\/$/, "");
const TEXT_TOO_LONG = /^(?:Text (\d+)|The source sentence) (.*?)\. (.*)$/;

/** Why there is no answer, as a sentence for the user. `input` is the field to mend, if any. */
class Problem extends Error {
  constructor(message, input = null, canBeCut = false) {
    super(message);
    this.input = input;
    this.canBeCut = canBeCut;
  }
}

/** Posts the body, or without one gets the route. Gives the `response`, its `text` and its `json`. */
async function call(route, body, key, signal) {
  try {
    const headers = new Headers({ "Content-Type": "application/json" });
    // Authorization is left to a proxy's own login. A header takes bytes, and curl sends UTF-8.
    headers.set("X-API-Key", String.fromCharCode(...new TextEncoder().encode(key)));
    const method = body ? "POST" : "GET";
    const response = await fetch(ROOT + route, {
      method,
      headers,
      signal,
      body: body && JSON.stringify(body),
    });
    const text = await response.text();
    return { response, text, json: parsed(text) };
  } catch {
    throw new Problem("The server cannot be reached. Check that it is running, and try again.");
  }
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function isAnswer(reply) {
  return reply.response.ok && reply.json !== null;
}

function curlCommand(route, body, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const parts = [`curl ${quoted(ROOT + route)}`, "-H 'Content-Type: application/json'"];
  if (needsKey) parts.push('-H "Authorization: Bearer $BERT_API_KEY"');
  parts.push(`-d ${quoted(JSON.stringify(body))}`);
  return parts.join(" \\\n  ");
}

/** The Problem in a reply that is no answer. `texts` has each field's texts, as they were sent. */
function problemIn({ response, json }, task, texts, keyInput) {
  const status = `${response.status} ${response.statusText}`.trim();
  const message = json?.error_type ? json.error : ""; // which only the model's server gives
  if (response.status === 413) return sizeProblem(message, task, texts);
  if (!message) {
    const source = "This came from a proxy or another program, and not from the model.";
    return new Problem(
      `The reply has status ${status}. ${source} Try again, or load the page anew.`,
    );
  }
  if (message.startsWith("The key ")) {
    const finding = keyInput.value.trim() ? "does not hold the right key" : "is empty";
    return new Problem(`“Key” ${finding}. Enter the server’s BERT_API_KEY there.`, keyInput);
  }
  if (response.status === 429) {
    return new Problem(`The server is busy (status ${status}). Try again in a moment.`);
  }
  return new Problem(`The server refused, with status ${status}. ${message}`);
}

function sizeProblem(message, task, texts) {
  const match = message.match(TEXT_TOO_LONG);
  if (!match) return requestSizeProblem(message, texts);
  const [, number, finding, remedy] = match;
  const canBeCut = remedy.includes('"truncate"');
  const meant = task.textsAt?.(texts[0], texts[1], number, canBeCut) ?? texts.flat();
  const culprit = longest(meant);
  const beside = finding.includes("tokens") && meant.find((own) => own.input !== culprit.input);
  const subject = beside ? `${culprit.name}, together with ${beside.fieldName},` : culprit.name;
  const advice = canBeCut ? "Shorten it, or press “Read only what fits”." : "Shorten it.";
  return new Problem(`${subject} ${finding}. ${advice}`, culprit.input, canBeCut);
}

/** The request has too many texts or too many bytes, for the server or for a proxy. */
function requestSizeProblem(message, texts) {
  const mostLines = message.match(/^There are .* Send at most (.*)\.$/)?.[1];
  if (mostLines) {
    const { fieldName, input } = texts.flat().at(-1);
    return new Problem(`${fieldName} has too many lines. Keep at most ${mostLines}.`, input);
  }
  const size = (own) => own.input.textLength;
  const { fieldName, input } = texts
    .flat()
    .reduce((best, own) => (size(own) > size(best) ? own : best));
  return new Problem(`${fieldName} is too long to be sent (status 413). Shorten it.`, input);
}

function longest(texts) {
  return texts.reduce((best, own) => (own.text.length > best.text.length ? own : best));
}
