// Calls to the server that sent this page. Paths are relative, so a proxy may serve it under any prefix.

import { recall, remember } from "./storage.js";

export class Refusal extends Error {
  constructor(error, status) {
    super(error?.message ?? `The server answered with status ${status}.`);
    this.type = error?.type;
    this.status = status;
  }
}

export class Unreachable extends Error {
  message = "The server cannot be reached. Is foveal serve still running?";
}

let key = recall("key") ?? "";

export function useKey(given) {
  key = given;
  remember("key", key);
}

export const hasKey = () => Boolean(key);

// The browser reports every failure of the network as a TypeError.
function rethrow(error) {
  throw error instanceof TypeError ? new Unreachable() : error;
}

async function call(path, body, signal) {
  // A header holds bytes, and the server compares those of the key in UTF-8.
  const headers = key ? { authorization: `Bearer ${String.fromCharCode(...bytesOf(key))}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(rethrow);
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  // Without our error in it, such a reply is from a proxy that cannot reach the server.
  if (!error && [502, 503, 504].includes(reply.status)) throw new Unreachable();
  throw new Refusal(error, reply.status);
}

const bytesOf = (text) => new TextEncoder().encode(text);
const ask = async (path, body, signal) => (await call(path, body, signal)).json().catch(rethrow);

export const readModel = async () => (await ask("v1/models")).data[0];
export const tokenize = (messages, signal) => ask("tokenize", { messages }, signal);
export const describe = (body, signal) => ask("playground/describe", body, signal);

// Resolves once the server has taken the request, to an iterator over its events.
export async function openChat(fields, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = { ...fields, stream: true, stream_options: options };
  return eventsOf(await call("v1/chat/completions", body, signal));
}

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(rethrow);
    if (done) throw new Unreachable();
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

// A browser cannot give a WebSocket a header, so the key goes into the name of a subprotocol.
export function openSocket() {
  const url = new URL("v1/realtime", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const escaped = [...bytesOf(key)].map((byte) => `%${byte.toString(16).padStart(2, "0")}`).join("");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${escaped}`] : ["realtime"]);
}
