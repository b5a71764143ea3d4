// The detail slider. Each of its stops is a count of tokens that the server gave, and no two are equal.

import { DETAILS, withMessages } from "./media.js";
import { Refusal, countTokens } from "./server.js";

const slider = document.getElementById("detail");
const output = document.getElementById("count");

export class Budget {
  detail = null;
  context = Infinity;
  #stops = [];
  #items = "";
  #round = 0;

  // `turns` gives the conversation as it would be sent now.
  constructor(turns, onError) {
    this.turns = turns;
    this.onError = onError;
    slider.addEventListener("input", () => {
      const stop = this.#stops[slider.valueAsNumber];
      this.detail = stop.details[0];
      this.#show(stop.count);
      this.refresh();
    });
  }

  // Only the latest call shows its result.
  async refresh() {
    const round = ++this.#round;
    const turns = this.turns();
    const items = turns.flatMap((turn) => turn.items);
    const names = items.map((item) => item.uuid).join();
    output.setAttribute("aria-busy", "true");
    try {
      await Promise.allSettled(items.map((item) => item.uploaded));
      if (round !== this.#round) return;
      const isEmpty = !items.length && turns.every((turn) => !turn.text);
      const count = isEmpty ? null : await withMessages(turns, this.detail, countTokens);
      const stops = names === this.#items ? this.#stops : await stopsFor(turns, items.length ? DETAILS : []);
      if (round !== this.#round) return;
      const stop = stops.find((stop) => stop.details.includes(this.detail));
      // New text adds the same number of tokens to every stop.
      this.#stops = stops.map((each) => ({ ...each, count: each.count + count - (stop?.count ?? count) }));
      this.#items = names;
      slider.disabled = stops.length < 2;
      slider.max = Math.max(stops.length - 1, 1);
      slider.value = slider.disabled ? 1 : stops.indexOf(stop);
      this.#show(count);
    } catch (error) {
      if (round !== this.#round) return;
      this.#show(null);
      this.onError(error);
    }
    output.setAttribute("aria-busy", "false");
  }

  #show(count) {
    const isOver = count >= this.context;
    const limit = isOver ? `, above the limit of ${(this.context - 1).toLocaleString("en")}` : "";
    output.textContent = count === null ? "" : `${count.toLocaleString("en")} prompt tokens${limit}`;
    output.classList.toggle("over", isOver);
    slider.setAttribute("aria-valuetext", output.textContent);
  }
}

async function stopsFor(turns, details) {
  const stops = new Map();
  for (const detail of details) {
    try {
      const count = await withMessages(turns, detail, countTokens);
      stops.set(count, { count, details: [...(stops.get(count)?.details ?? []), detail] });
    } catch (error) {
      if (!(error instanceof Refusal && error.status === 400)) throw error; // else the model has no such stop
    }
  }
  return [...stops.values()].sort((one, other) => one.count - other.count);
}
