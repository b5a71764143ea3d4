// Whether the server can be used. The page waits for one that is down, and asks for a key that it wants.

import { page } from "./dom.js";
import { report, withdraw } from "./problems.js";
import { Unreachable, hasKey, readModel, useKey } from "./server.js";

const RETRY_MS = 1500;
const ROUTES = { embed: "/v1/embeddings", rerank: "/v1/rerank", transcribe: "/v1/audio/transcriptions" };

// Fires "ready" whenever the server answers after a time in which it did not.
export const connection = Object.assign(new EventTarget(), { context: Infinity });

let retry;

// Resolves to whether the server can be used.
export async function check() {
  try {
    const model = await readModel();
    page.model.textContent = model.id;
    connection.context = model.max_model_len;
    report("model", ...(model.task ? [`This model cannot chat. Use it through ${ROUTES[model.task]}.`] : []));
    return true;
  } catch (error) {
    if (!handleOutage(error)) retryLater(error);
    return false;
  }
}

export async function connect() {
  clearTimeout(retry);
  retry = null;
  if (!(await check())) return;
  if (page.login.contains(document.activeElement)) page.question.focus();
  page.login.hidden = true;
  page.key.value = "";
  withdraw("connection");
  connection.dispatchEvent(new Event("ready"));
}

// Handles an error that affects every request: a lost server or a missing key. Returns whether it was one.
export function handleOutage(error) {
  if (error.status === 401) askForKey();
  else if (error instanceof Unreachable) retryLater(error);
  else return false;
  return true;
}

function retryLater(error) {
  report("connection", error.message);
  retry ??= setTimeout(connect, RETRY_MS);
}

// The focus stays in the message box if it has text, or the user's next words would go into the key.
function askForKey() {
  report("connection", ...(hasKey() ? ["That is not one of this server's keys."] : []));
  if (!page.login.hidden) return;
  page.login.hidden = false;
  if (!page.question.value) page.key.focus();
}

page.login.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(page.key.value.trim());
  withdraw("connection");
  connect();
});
