// The problems above the input box. Each source sets its lines, and withdraws them once they are solved.

import { element, page, update } from "./dom.js";

const lines = new Map();

export function report(source, ...messages) {
  lines.set(source, messages);
  const distinct = [...new Set([...lines.values()].flat())];
  update(page.problem, distinct.map((message) => element("p", "", message)));
}

export const reportAlso = (source, message) => report(source, ...(lines.get(source) ?? []), message);
export const withdraw = (...sources) => sources.forEach((source) => report(source));

// Rewrites a server's message for the page. For example, a part's path becomes the file's name.
export function explain(message, turns = []) {
  const named = (path, turn, part) => turns[turn]?.items[part]?.file.name ?? path;
  return message
    .replace(/[\w.[\]]*mm_processor_kwargs\.pages/g, "Pages")
    .replace(/messages\[(\d+)\]\.content\[(\d+)\](?:\.\w+)*/g, named)
    .replace(/^item\.content\[0\](?:\.\w+)*/, "The frame")
    .replace(/^item /, "The message ")
    .replace(/^messages: /, "")
    .replace("set max_pixels", "move Detail");
}
