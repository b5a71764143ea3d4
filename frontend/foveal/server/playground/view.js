// Turns and files as elements. Every string becomes a text node, so nothing that a user or a model wrote is markup.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function figureOf(item, playable) {
  const name = element("figcaption", "", item.file.name);
  name.title = item.file.name;
  if (item.kind === "audio" && !playable) return element("figure", "", name);
  const preview = element(item.kind === "image" ? "img" : item.kind);
  Object.assign(preview, { src: item.preview, alt: "", controls: playable });
  preview.addEventListener("error", () => preview.remove()); // the server reads more formats than a browser
  return element("figure", "", preview, name);
}

export function attachmentOf(item, onRemove) {
  const remove = element("button", "", "×");
  remove.type = "button";
  remove.setAttribute("aria-label", `Remove ${item.file.name}`);
  remove.addEventListener("click", onRemove);
  return element("li", "", figureOf(item, false), remove);
}

export function questionOf({ text, items }) {
  return element("article", "user", ...items.map((item) => figureOf(item, true)), element("p", "text", text));
}

export class AnswerView {
  #thought = element("p", "thought");
  #text = element("p", "text");
  #facts = element("p", "facts");
  root = element("article", "assistant", this.#thought, this.#text, this.#facts);

  constructor() {
    this.root.setAttribute("aria-busy", "true");
  }

  show({ text, thought, firstSeconds, rate, usage, remark }) {
    this.#thought.textContent = thought.trim();
    this.#text.textContent = text.trimStart();
    const facts = usage ? [fact("first", bold(duration(firstSeconds)), " to the first token"), ...reuseOf(usage)] : [];
    if (rate) facts.push(fact("rate", `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`));
    if (remark) facts.push(fact("remark", remark));
    this.#facts.replaceChildren(...facts);
  }

  end(problem) {
    if (problem) this.root.append(element("p", "error", problem));
    this.root.setAttribute("aria-busy", "false");
  }
}

const fact = (name, ...children) => element("span", name, ...children);
const bold = (text) => element("b", "", text);
const number = (value) => value.toLocaleString("en");
const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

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
