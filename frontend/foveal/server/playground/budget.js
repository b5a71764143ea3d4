// The detail slider. Each of its stops is a count of tokens that the server gave, and no two are equal.

import { connection, handleOutage } from "./connection.js";
import { element, number, page, update } from "./dom.js";
import { DETAILS, itemsOf, withMessages } from "./media.js";
import { explain, report, withdraw } from "./problems.js";
import { tokenize } from "./server.js";

const PAUSE_MS = 150; // so that typing does not ask for a count at each key

// Fires "move" when the user has chosen another detail.
export class Budget extends EventTarget {
  #subject;
  #stops = [];
  #files = ""; // the files that the stops belong to, as JSON
  #round = 0;
  #timer;
  #again = () => this.refresh();

  // `subject` gives what is counted now: its `turns()` as they would be sent, its `detail`, and a `unit`.
  constructor(subject) {
    super();
    this.#subject = subject;
    page.detail.addEventListener("input", () => {
      const stop = this.#stops[page.detail.valueAsNumber];
      subject().detail = stop.details[0];
      this.#show(stop.count);
      this.dispatchEvent(new Event("move"));
      this.refresh();
    });
    connection.addEventListener("ready", () => (this.#files = "")); // it may serve another model now
  }

  // Only the latest call shows its result.
  refresh() {
    const round = ++this.#round;
    const waiting = itemsOf(this.#subject().turns()).filter((item) => !item.description);
    clearTimeout(this.#timer);
    page.count.setAttribute("aria-busy", "true");
    if (!waiting.length) return void (this.#timer = setTimeout(() => this.#count(round), PAUSE_MS));
    for (const item of waiting) item.addEventListener("change", this.#again, { once: true });
    page.detail.disabled = true;
    this.#say("waiting for the upload");
    this.#warn([]);
    withdraw("count");
  }

  async #count(round) {
    const { detail } = this.#subject();
    const turns = this.#subject().turns();
    const items = itemsOf(turns);
    const files = JSON.stringify(items);
    const isLatest = () => round === this.#round;
    let [reply, failure] = [{}, null];
    try {
      if (items.length || turns.some((turn) => turn.text)) {
        reply = await withMessages(turns, detail, tokenize).catch((error) => {
          if (error.status !== 400) throw error;
          failure = error; // another detail may still work
          return {};
        });
      }
      if (!isLatest()) return;
      const stops = files === this.#files ? this.#stops : await stopsFor(turns, isLatest);
      await Promise.all(items.map((item) => isLatest() && item.measure(detail)));
      if (!isLatest()) return;
      this.#files = files;
      this.#place(stops, detail, reply.count);
    } catch (error) {
      if (!isLatest()) return;
      [reply, failure] = [{}, handleOutage(error) ? null : error];
    }
    report("count", ...(failure ? [explain(failure.message, turns)] : []));
    const isAboutDraft = (line) => line.startsWith(`messages[${turns.length - 1}]`);
    this.#warn((reply.warnings ?? []).filter(isAboutDraft).map((line) => explain(line, turns)));
    this.#show(reply.count);
    page.count.setAttribute("aria-busy", "false");
  }

  #place(stops, detail, count) {
    const stop = stops.find((stop) => stop.details.includes(detail));
    // New text adds the same number of tokens to every stop.
    const added = count - stop?.count || 0;
    this.#stops = stops.map((each) => ({ ...each, count: each.count + added }));
    page.detail.disabled = stops.length < 2;
    page.detail.max = Math.max(stops.length - 1, 1);
    page.detail.value = page.detail.disabled ? 1 : stops.indexOf(stop);
  }

  #show(count) {
    const isOver = count >= connection.context;
    const limit = isOver ? `, above the limit of ${number(connection.context - 1)}` : "";
    this.#say(Number.isFinite(count) ? `${number(count)} ${this.#subject().unit}${limit}` : "", isOver);
  }

  #say(text, isOver = false) {
    page.count.textContent = text;
    page.count.classList.toggle("over", isOver);
    page.detail.setAttribute("aria-valuetext", text);
  }

  #warn(warnings) {
    update(page.warnings, warnings.map((warning) => element("p", "warning", warning)));
  }
}

// The details that the server refuses share the last stop, where the page says why.
async function stopsFor(turns, isWanted) {
  const stops = new Map();
  for (const detail of itemsOf(turns).length ? DETAILS : []) {
    if (!isWanted()) break;
    const { count } = await withMessages(turns, detail, tokenize).catch((error) => {
      if (error.status !== 400) throw error;
      return { count: Infinity };
    });
    stops.set(count, { count, details: [...(stops.get(count)?.details ?? []), detail] });
  }
  return [...stops.values()].sort((one, other) => one.count - other.count);
}
