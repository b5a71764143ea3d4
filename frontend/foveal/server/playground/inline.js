// Markdown inside a line: code, emphasis and links. It is read in one pass, and what is left open stays text.

import { element, filled } from "./dom.js";

const MOST_OPEN = 16; // markers that wait for their end; this bounds the search for one, and the nesting
const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?:https?|mailto):[^\s<>]+>|\bhttps?:\/\/(?=\w)/g;
const TARGET = /\(((?:[^\s()]|\([^\s()]{0,200}\)){0,2000})(?: "[^"\n]{0,200}")?\)/y;
const BARE_URL = /(?:[^\s<>()[\]"*`]|\([^\s<>()]{0,200}\)){1,2000}/y;
const WORD = /[\p{L}\p{N}]/u;

// Returns nodes and strings.
export function renderInline(text) {
  return new InlineReader(text).read();
}

class InlineReader {
  #text;
  #place = 0;
  #parts = [];
  #open = []; // each has a `mark`, and the `index` of the part that holds it as text
  #codeEnds;

  constructor(text) {
    this.#text = text;
    this.#codeEnds = codeEndsOf(text);
  }

  read() {
    for (let found; (found = matchAt(MARK, this.#text, this.#place)); ) {
      const [mark] = found;
      this.#parts.push(this.#text.slice(this.#place, found.index));
      this.#place = found.index + mark.length;
      if (!this.#take(mark, found.index)) this.#parts.push(mark);
    }
    this.#parts.push(this.#text.slice(this.#place));
    return joined(this.#parts);
  }

  // Returns something false if the mark is only text.
  #take(mark, start) {
    if (mark[0] === "\\") return this.#parts.push(mark[1]);
    if (mark[0] === "`") return this.#code(start, mark.length);
    if (mark[0] === "<") return this.#address(mark.slice(1, -1));
    if (mark[0] === "h") return this.#bareAddress(start);
    if (mark.endsWith("[")) return this.#begin(mark);
    if (mark === "]") return this.#link();
    return this.#emphasis(mark, start);
  }

  #begin(mark) {
    if (this.#open.length === MOST_OPEN) this.#open.shift();
    this.#open.push({ mark, index: this.#parts.length });
    return this.#parts.push(mark);
  }

  #code(start, length) {
    const end = this.#codeEnds.get(start);
    if (!end) return false;
    const code = this.#text.slice(this.#place, end);
    this.#place = end + length;
    return this.#parts.push(element("code", "", code.trim() || code));
  }

  #address(url) {
    const link = !this.#open.some(isBracket) && linkTo(url);
    return link && this.#parts.push(filled(link, [url]));
  }

  #bareAddress(start) {
    let url = matchAt(BARE_URL, this.#text, start)[0];
    while (/[.,;:!?'_~]/.test(url.at(-1))) url = url.slice(0, -1);
    this.#place = start + url.length;
    return this.#address(url) || this.#parts.push(url);
  }

  // An image becomes a link too, so that nothing is fetched.
  #link() {
    const depth = this.#open.findLastIndex(isBracket);
    if (depth < 0) return false;
    const target = matchAt(TARGET, this.#text, this.#place);
    const link = target && linkTo(target[1]);
    if (!link) return void this.#open.splice(depth, 1);
    const label = joined(this.#parts.splice(this.#open[depth].index).slice(1));
    this.#open = this.#open.slice(0, depth).filter((each) => !isBracket(each)); // no link holds another
    this.#place += target[0].length;
    return this.#parts.push(filled(link, label.length ? label : [target[1]]));
  }

  #emphasis(mark, start) {
    if (mark.length > 3 || (mark[0] === "~" && mark.length !== 2)) return false;
    const [before, after] = [this.#text[start - 1] ?? " ", this.#text[this.#place] ?? " "];
    const isNumber = /\d/.test(before) && /\d/.test(after); // as in 2*3*4
    const touches = (side, other) => /\S/.test(side) && !isNumber && !(mark[0] === "_" && WORD.test(other));
    // In `a *(b)*` and `(*a*)`, punctuation lets a mark face only one way.
    const faces = (side, other) => touches(side, other) && (WORD.test(side) || !WORD.test(other));
    let left = mark;
    const mayClose = faces(before, after) || (mark.length === 2 && touches(before, after));
    for (let closed; left && mayClose && (closed = this.#close(left)); ) left = left.slice(closed);
    if (!left) return true;
    return faces(after, before) ? this.#begin(left) : this.#parts.push(left);
  }

  // Ends the innermost emphasis of this kind. Returns how many of the mark's characters that took.
  #close(mark) {
    const depth = this.#open.findLastIndex((each) => each.mark[0] === mark[0]);
    if (depth < 0) return 0;
    const opener = this.#open[depth];
    const length = Math.min(opener.mark.length, mark.length, 2);
    const tag = mark[0] === "~" ? "del" : length === 2 ? "strong" : "em";
    const inner = joined(this.#parts.splice(opener.index + 1));
    opener.mark = this.#parts[opener.index] = opener.mark.slice(length);
    this.#open.length = opener.mark ? depth + 1 : depth;
    this.#parts.push(filled(element(tag), inner));
    return length;
  }
}

const isBracket = ({ mark }) => mark.endsWith("[");

function matchAt(pattern, text, place) {
  pattern.lastIndex = place;
  return pattern.exec(text);
}

// Maps the place of each run of backticks to that of the next run of its length.
function codeEndsOf(text) {
  const [ends, latest] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (latest.has(run.length)) ends.set(latest.get(run.length), index);
    latest.set(run.length, index);
  }
  return ends;
}

function linkTo(url) {
  if (!/^(https?:\/\/|mailto:)./i.test(url)) return null;
  return Object.assign(element("a"), { href: url, title: url, target: "_blank", rel: "noopener noreferrer" });
}

// Joins neighbouring strings.
function joined(parts) {
  const result = [];
  for (const part of parts) {
    if (typeof part === "string" && typeof result.at(-1) === "string") result[result.length - 1] += part;
    else if (part) result.push(part);
  }
  return result;
}
