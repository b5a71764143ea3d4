// The conversation, and what the user's keys, drops and clicks do to it.

import { Budget } from "./budget.js";
import { Item, withMessages } from "./media.js";
import { countTokens, openChat, readModel, useKey } from "./server.js";
import { AnswerView, attachmentOf, questionOf } from "./view.js";

// Without the penalty and the token limit, a small model can repeat itself for ever.
const SAMPLING = { temperature: 0, frequency_penalty: 0.2 };
const MAX_TOKENS = 1024;
const TYPING_MS = 200;
const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));

let turns = [];
let attached = [];
let running = null; // the AbortController of the answer that is being written
const draft = () => ({ role: "user", text: page.question.value, items: attached });
const budget = new Budget(() => [...turns, draft()], complain);

// `sent` are the turns of the request. A part's path in it means nothing to someone who dropped a file.
function explain(error, sent = [...turns, draft()]) {
  if (error instanceof TypeError) return "The server cannot be reached. Is foveal serve still running?";
  const named = (path, turn, part) => sent[turn]?.items[part]?.file.name ?? path;
  return error.message.replace(/^messages\[(\d+)\]\.content\[(\d+)\][\w.]*/, named).replace(/^messages: /, "");
}

function complain(error, sent) {
  if (error.status !== 401) return void (page.problem.textContent = explain(error, sent));
  if (page.login.hidden) {
    page.login.hidden = false;
    page.key.focus();
  }
}

async function connect() {
  const model = await readModel();
  page.model.textContent = model.id;
  budget.context = model.max_model_len;
}

function setAttached(items) {
  attached = items;
  page.attached.replaceChildren(
    ...items.map((item) =>
      attachmentOf(item, () => {
        page.problem.textContent = "";
        detach(item);
        page.question.focus();
      }),
    ),
  );
}

function detach(item) {
  setAttached(attached.filter((other) => other !== item));
  item.release();
  budget.refresh();
}

function attach(files) {
  page.problem.textContent = "";
  const items = [...files].map((file) => new Item(file));
  for (const item of items) {
    item.upload().catch((error) => {
      if (error.status !== 401 && attached.includes(item)) detach(item);
      complain(error, [{ items: [item] }]);
    });
  }
  setAttached([...attached, ...items]);
  budget.refresh();
  page.question.focus();
}

// Scrolls to the newest text, unless the reader has scrolled up.
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  change();
  if (scrollHeight - scrollTop - clientHeight < 60) page.scroller.scrollTop = page.scroller.scrollHeight;
}

async function write(answer, view, conversation, signal) {
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  await Promise.race([stopped, Promise.allSettled(conversation.at(-1).items.map((item) => item.uploaded))]);
  let began;
  const events = await withMessages(conversation, budget.detail, async (messages) => {
    const count = await countTokens(messages, signal);
    const room = budget.context - count;
    following(() => view.show({ ...answer, remark: `reading ${count.toLocaleString("en")} prompt tokens` }));
    began = performance.now();
    return openChat({ messages, ...SAMPLING, max_tokens: Math.max(Math.min(MAX_TOKENS, room), 1) }, signal);
  });
  for await (const { choices, usage } of events) {
    const seconds = (performance.now() - began) / 1000;
    answer.firstSeconds ??= seconds;
    answer.usage = usage;
    answer.text += choices[0]?.delta.content ?? "";
    answer.thought += choices[0]?.delta.reasoning ?? "";
    if (usage.completion_tokens > 4) answer.rate = (usage.completion_tokens - 1) / (seconds - answer.firstSeconds);
    if (choices[0]?.finish_reason === "length") answer.remark = `cut off at ${usage.completion_tokens} tokens`;
    following(() => view.show(answer));
  }
}

async function send() {
  const question = draft();
  if (running || !(question.text.trim() || question.items.length)) return;
  const [before, shown, view] = [turns, questionOf(question), new AnswerView()];
  const answer = { role: "assistant", text: "", thought: "", items: [] };
  const conversation = (turns = [...before, question, answer]);
  page.problem.textContent = page.question.value = "";
  setAttached([]);
  page.turns.append(shown, view.root);
  page.scroller.scrollTop = page.scroller.scrollHeight;
  page.send.textContent = "Stop";
  running = new AbortController();
  let failure;
  try {
    await write(answer, view, [...before, question], running.signal);
  } catch (error) {
    if (running.signal.aborted) answer.remark = "stopped";
    else failure = error;
  }
  running = null;
  page.send.textContent = "Send";
  if (answer.usage) {
    following(() => {
      view.show(answer);
      view.end(failure && explain(failure, conversation));
    });
  } else if (turns === conversation) {
    // Nothing came, so the question goes back to where it can be changed and sent again.
    turns = before;
    shown.remove();
    view.root.remove();
    page.question.value = [question.text, page.question.value].filter(Boolean).join("\n");
    setAttached([...question.items, ...attached]);
    if (failure) complain(failure, conversation);
  }
  budget.refresh();
}

page.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
  page.question.focus();
});

page.question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});

let typing;
page.question.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => budget.refresh(), TYPING_MS);
});

page.clear.addEventListener("click", () => {
  running?.abort();
  for (const item of turns.flatMap((turn) => turn.items)) item.release();
  turns = [];
  page.turns.replaceChildren();
  page.problem.textContent = "";
  page.question.focus();
  budget.refresh();
});

page.login.addEventListener("submit", async (event) => {
  event.preventDefault();
  useKey(page.key.value.trim());
  try {
    await connect();
  } catch (error) {
    page.problem.textContent = error.status === 401 ? "That is not one of this server's keys." : explain(error);
    return;
  }
  page.login.hidden = true;
  page.problem.textContent = page.key.value = "";
  page.question.focus();
  budget.refresh();
});

page.attach.addEventListener("click", () => page.files.click());
page.files.addEventListener("change", () => {
  attach(page.files.files);
  page.files.value = "";
});

const hasFiles = (transfer) => transfer.types.includes("Files");
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  attach(event.clipboardData.files);
});
addEventListener("dragover", (event) => {
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});

connect().catch(complain);
