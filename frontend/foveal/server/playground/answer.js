// An answer: its text as it grows, what it reused, and its element.

import { button, element, number, update } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

// Without the penalty and the token limit, a small model can repeat itself for ever.
export const SAMPLING = { temperature: 0, frequency_penalty: 0.2 };
export const MAX_TOKENS = 1024;
const COPIED_MS = 2000;

export class Answer {
  role = "assistant";
  items = [];
  // These are kept over a reload. `usage` is in the shape of a chat completion's.
  state = { text: "", thought: "", warnings: [], remark: "", problem: "", firstSeconds: null, usage: null };

  #began = performance.now();
  #frame = null;
  #thought = element("p", "thought");
  #text = element("div", "text markdown");
  #notes = element("div");
  #figures = element("span", "figures");
  #copy = button("Copy", "Copy the answer", () => this.#copyText());
  root = element("article", "assistant", this.#thought, this.#text, this.#notes);

  constructor(state) {
    Object.assign(this.state, state);
    this.root.append(element("p", "facts", this.#figures, this.#copy));
    this.root.setAttribute("aria-busy", "true");
    this.#draw();
  }

  get text() {
    return this.state.text;
  }

  get hasBegun() {
    return this.state.firstSeconds !== null;
  }

  toJSON() {
    const isBusy = this.root.getAttribute("aria-busy") === "true";
    return { role: this.role, items: [], state: { ...this.state, ...(isBusy && { remark: "stopped" }) } };
  }

  // The time to the first token is counted from here.
  wait(remark) {
    this.#began = performance.now();
    this.set({ remark });
  }

  add({ text = "", thought = "", usage = this.state.usage }) {
    const { state } = this;
    const seconds = (performance.now() - this.#began) / 1000;
    const firstSeconds = state.firstSeconds ?? seconds;
    const [tokens, writing] = [usage?.completion_tokens, seconds - firstSeconds];
    const rate = tokens > 4 && writing > 0 ? (tokens - 1) / writing : null;
    const remark = this.hasBegun ? state.remark : "";
    this.set({ text: state.text + text, thought: state.thought + thought });
    this.set({ usage, firstSeconds, rate, remark });
  }

  cutOff() {
    this.set({ remark: `cut off at ${number(this.state.usage.completion_tokens)} tokens` });
  }

  // However fast tokens come, it is drawn once for each frame of the screen.
  set(fields) {
    Object.assign(this.state, fields);
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  end() {
    this.#draw();
    this.root.setAttribute("aria-busy", "false");
  }

  #draw() {
    const { text, thought, warnings, problem } = this.state;
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.#thought.textContent = thought.trim();
    update(this.#text, renderMarkdown(text.trimStart()));
    const notes = warnings.map((warning) => element("p", "warning", warning));
    update(this.#notes, problem ? [...notes, element("p", "error", problem)] : notes);
    update(this.#figures, figuresOf(this.state));
    this.#copy.hidden = !text.trim();
  }

  async #copyText() {
    const text = this.text.trim();
    let isCopied = true;
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      isCopied = copyByCommand(text);
    }
    this.#copy.textContent = isCopied ? "Copied" : "The browser refused to copy";
    setTimeout(() => (this.#copy.textContent = "Copy"), COPIED_MS);
  }
}

// A page that came over plain HTTP from another machine has no `navigator.clipboard`.
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  removeEventListener("copy", fill);
  return isCopied;
}

const fact = (name, ...children) => element("span", name, ...children);
const bold = (text) => element("b", "", text);
const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

function figuresOf({ firstSeconds, usage, rate, remark }) {
  return [
    firstSeconds !== null && fact("first", bold(duration(firstSeconds)), " to the first token"),
    ...(usage?.prompt_tokens ? reuseOf(usage) : []),
    rate && fact("rate", `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`),
    remark && fact("remark", remark),
  ].filter(Boolean);
}

function reuseOf({ prompt_tokens: prompt, prompt_tokens_details: details }) {
  const { cached_tokens: cached, encoded_tokens: encoded, multimodal_tokens: rows } = details;
  const bar = element("span", "bar");
  bar.style.setProperty("--share", `${(100 * cached) / prompt}%`);
  const facts = [fact("reused", bar, bold(number(cached)), ` of ${number(prompt)} prompt tokens reused`)];
  const total = Object.values(rows).reduce((sum, count) => sum + count, 0);
  if (total && encoded !== null) {
    const kinds = Object.keys(rows).join(" and ");
    facts.push(fact("encoded", bold(number(encoded)), ` of ${number(total)} ${kinds} tokens encoded`));
  }
  return facts;
}
