// A model's Markdown as elements. HTML in it stays text. The work is linear in the length of any text.

import { element, filled } from "./dom.js";
import { renderInline } from "./inline.js";

const MOST_DEPTH = 8; // of lists and quotes; each level reads its lines again
const MOST_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/s;
const RULE = /^(-{3,}|\*{3,}|_{3,})$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-+*]|(\d{1,9})[.)]) +/;

// Returns an element for each block.
export function renderMarkdown(text) {
  const untabbed = (line) => line.replace(/^\t+(?=[-+*] |\d+[.)] )/, (tabs) => "    ".repeat(tabs.length));
  return blocksOf(text.split(/\r?\n/).map(untabbed), 0);
}

function blocksOf(lines, depth) {
  const [blocks, paragraph] = [[], []];
  const readers = [code, heading, rule, ...(depth < MOST_DEPTH ? [quote, list] : []), table];
  const endParagraph = () => paragraph.length && blocks.push(inline("p", paragraph.splice(0).join("\n")));
  for (let at = 0; at < lines.length; ) {
    let found;
    for (const read of readers) found ||= read(lines, at, depth);
    if (found || isBlank(lines[at])) endParagraph();
    else paragraph.push(lines[at]);
    if (found) blocks.push(found.block);
    at = found ? found.end : at + 1;
  }
  endParagraph();
  return blocks;
}

const inline = (tag, text) => filled(element(tag), renderInline(text));
const isBlank = (line) => !/\S/.test(line);
const indentOf = (line) => /^ */.exec(line)[0].length;
const outdented = (line, most) => line.slice(Math.min(indentOf(line), most));

// The first line from `at` on that does not belong.
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at])) at++;
  return at;
}

// Each reader returns its `block` and the line at which that `end`s, if one begins at this line.

function code(lines, at) {
  const [, indent, fence] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line.trim()));
  const text = lines.slice(at + 1, end).map((line) => outdented(line, indent.length));
  return { block: element("pre", "", element("code", "", text.join("\n"))), end: end + 1 };
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  // The page's title is the only h1.
  return marks && { block: inline(`h${Math.min(marks.length + 1, 6)}`, text.trim()), end: at + 1 };
}

function rule(lines, at) {
  return RULE.test(lines[at].replaceAll(" ", "")) && { block: element("hr"), end: at + 1 };
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  if (end === at) return null;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { block: filled(element("blockquote"), blocksOf(inner, depth + 1)), end };
}

// An item takes every line that is indented further than its marker, since models seldom align them.
function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const block = first[2] ? Object.assign(element("ol"), { start: first[2] }) : element("ul");
  for (let item = first; item && !item[2] === !first[2]; item = ITEM.exec(lines[at] ?? "")) {
    const [{ length: width }, { length: indent }] = item;
    const end = endOf(lines, at + 1, (line) => isBlank(line) || indentOf(line) > indent + 1);
    const rest = lines.slice(at + 1, end).map((line) => outdented(line, width));
    const entry = filled(element("li"), blocksOf([lines[at].slice(width), ...rest], depth + 1));
    if (item[2] && item[2] !== first[2]) entry.value = item[2]; // the model's numbers, unless all are one
    block.append(entry);
    at = end;
  }
  return { block, end: at };
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const [names, dashes] = [cellsOf(lines[at]), cellsOf(lines[at + 1])];
  if (names.length !== dashes.length || !dashes.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const sides = dashes.map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "centre" : "right"));
  const rowOf = (tag, cells) =>
    element("tr", "", ...cells.map((cell, index) => filled(element(tag, sides[index]), renderInline(cell))));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const rows = lines.slice(at + 2, end).map((line) => rowOf("td", cellsOf(line)));
  const head = element("thead", "", rowOf("th", names));
  return { block: element("table", "", head, filled(element("tbody"), rows)), end };
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  if (cells.length > MOST_COLUMNS) cells.push(cells.splice(MOST_COLUMNS - 1).join("|"));
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}
