// Connects the parts of the page, and handles its buttons and keys.

import { Budget } from "./budget.js";
import { chat } from "./chat.js";
import { connect, connection, handleOutage } from "./connection.js";
import { conversation } from "./conversation.js";
import { page } from "./dom.js";
import { draft } from "./draft.js";
import { live } from "./live.js";
import { itemsOf } from "./media.js";
import { report, withdraw } from "./problems.js";
import { restore, save } from "./saving.js";

const source = () => (live.isOn ? live : chat);
const budget = new Budget(source);

function changed() {
  // With no file left the slider is disabled, and a detail that it cannot show must not linger.
  if (!itemsOf(chat.turns()).length) chat.detail = null;
  budget.refresh();
  save();
}

function send() {
  if (conversation.isRunning) return;
  withdraw("send", "files", "uploads");
  source().send();
}

// After a reload, the files of the earlier turns must be described again too.
function uploadAll() {
  draft.upload(draft.items.filter((item) => item.takeRetry()));
  for (const item of itemsOf(conversation.turns).filter((item) => item.takeRetry())) {
    item.ready().catch((error) => handleOutage(error) || report("send", error.message));
  }
}

await restore();

for (const part of [draft, conversation, live]) part.addEventListener("change", changed);
draft.addEventListener("edit", () => withdraw("send"));
budget.addEventListener("move", () => {
  withdraw("send");
  if (live.isOn) live.applyDetail();
  save();
});
connection.addEventListener("ready", () => {
  withdraw("send");
  uploadAll();
  changed();
});

// Send turns into Stop, so the second click of a double click must do nothing.
page.send.addEventListener("click", (event) => {
  page.question.focus();
  if (event.detail > 1) return;
  if (conversation.isRunning) conversation.stop();
  else send();
});
page.composer.addEventListener("submit", (event) => event.preventDefault());
page.question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
addEventListener("keydown", (event) => event.key === "Escape" && conversation.stop());

page.clear.addEventListener("click", () => {
  conversation.clear();
  live.restart();
  withdraw("send", "files", "live");
  page.question.focus();
});

for (const name of ["camera", "screen"]) {
  page[name].addEventListener("click", async () => {
    await live.start(name);
    page.question.focus();
  });
}
page.leave.addEventListener("click", () => {
  conversation.stop();
  live.stop();
  page.question.focus();
});

page.send.disabled = false;
connect();
