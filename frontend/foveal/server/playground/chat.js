// Answers from the chat route, which is sent the whole conversation each time.

import { MAX_TOKENS, SAMPLING } from "./answer.js";
import { connection } from "./connection.js";
import { conversation } from "./conversation.js";
import { number } from "./dom.js";
import { draft } from "./draft.js";
import { itemsOf, withMessages } from "./media.js";
import { explain } from "./problems.js";
import { openChat, tokenize } from "./server.js";

export const chat = {
  detail: null,
  unit: "prompt tokens",
  turns: () => [...conversation.turns, draft.turn],

  send() {
    const question = draft.turn;
    if (question.text.trim() || question.items.length) conversation.ask(question, this);
  },

  async write(answer, turns, signal) {
    if (itemsOf(turns).some((item) => !item.description)) answer.wait("waiting for the upload");
    const events = await withMessages(turns, this.detail, async (messages) => {
      const { count } = await tokenize(messages, signal);
      const room = Math.max(Math.min(MAX_TOKENS, connection.context - count), 1);
      answer.wait(`reading ${number(count)} prompt tokens`);
      return openChat({ messages, ...SAMPLING, max_tokens: room }, signal);
    });
    // Each request repeats the warnings about the earlier turns.
    const isNew = (warning) => !turns.some((turn) => turn.state?.warnings.includes(warning));
    for await (const { choices: [choice], usage, warnings } of events) {
      if (signal.aborted) return;
      if (warnings) answer.set({ warnings: warnings.map((line) => explain(line, turns)).filter(isNew) });
      answer.add({ text: choice?.delta.content ?? "", thought: choice?.delta.reasoning ?? "", usage });
      if (choice?.finish_reason === "length") answer.cutOff();
    }
  },
};
