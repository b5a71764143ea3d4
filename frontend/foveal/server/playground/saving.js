// Saves the conversation, the draft and the detail, and brings them back after a reload.

import { Answer } from "./answer.js";
import { chat } from "./chat.js";
import { conversation } from "./conversation.js";
import { draft } from "./draft.js";
import { Item, itemsOf } from "./media.js";
import { report, reportAlso } from "./problems.js";
import { recall, recallFiles, remember, rememberFiles } from "./storage.js";

const NOT_KEPT = "The browser would not store this chat, so a reload would lose some of it.";

let isRestored = false;
let writes = 0; // of files, that have not ended
let hasLostFiles = false;
let isKept = true;

export async function save() {
  if (!isRestored) return;
  const { turns, unanswered } = conversation.saved;
  const drafts = [draft.turn, unanswered].filter(Boolean);
  const plain = (turn) => (turn instanceof Answer ? turn : { ...turn, root: undefined });
  const hasText = remember("chat", { turns: turns.map(plain), drafts, detail: chat.detail });
  const items = itemsOf([...turns, ...drafts]);
  writes++;
  const files = new Map(items.map((item) => [item.uuid, item.file]));
  await rememberFiles(files).catch(() => (hasLostFiles = true));
  writes--;
  hasLostFiles &&= items.length > 0;
  isKept = (hasText && !hasLostFiles) || !(items.length || turns.length || draft.turn.text);
  report("storage", ...(isKept ? [] : [NOT_KEPT]));
}

export async function restore() {
  const { turns = [], drafts = [], detail = null } = recall("chat") ?? {};
  const files = await recallFiles(itemsOf([...turns, ...drafts]).map((item) => item.uuid));
  const revived = (turn) => {
    for (const { name } of turn.items.filter(({ uuid }) => !files.has(uuid))) {
      reportAlso("files", `${name} was not kept by the browser. Attach it again.`);
    }
    const kept = turn.items.filter(({ uuid }) => files.has(uuid));
    return { ...turn, items: kept.map((item) => new Item(files.get(item.uuid), item)) };
  };
  for (const turn of turns) {
    const answer = turn.state && new Answer(turn.state);
    answer?.end();
    conversation.add(answer ?? revived(turn));
  }
  chat.detail = detail;
  for (const turn of drafts) draft.putBack(revived(turn));
  isRestored = true;
}

// An answer that is half written is saved here. The browser asks before it drops what is not stored.
addEventListener("beforeunload", (event) => {
  if (writes || !isKept) event.preventDefault();
  save();
});
addEventListener("pagehide", save);
