// Calls to the server that sent this page. Paths are relative, so a proxy may serve it under any prefix.

export class Refusal extends Error {
  constructor(error, status) {
    super(error?.message ?? `The server answered with status ${status}.`);
    this.type = error?.type;
    this.param = error?.param;
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {} // without storage, the key lasts until the page is reloaded

export function useKey(given) {
  key = given;
  try {
    sessionStorage.setItem("key", key);
  } catch {}
}

async function call(path, body, signal) {
  // A header holds bytes, and the server compares those of the key in UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${bytes}` }) };
  const reply = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (reply.ok) return reply;
  throw new Refusal((await reply.json().catch(() => ({}))).error, reply.status);
}

export async function readModel() {
  return (await (await call("v1/models")).json()).data[0];
}

export async function countTokens(messages, signal) {
  return (await (await call("tokenize", { messages }, signal)).json()).count;
}

// Resolves once the server has taken the request, to an iterator over its events.
export async function openChat(fields, signal) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  return eventsOf(await call("v1/chat/completions", body, signal));
}

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer had ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Refusal(event.error, event.error.code);
      if (!event.keep_alive) yield event;
    }
  }
}
