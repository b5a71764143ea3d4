// The camera or the screen: its preview, and its frames as JPEG.

import { element, page } from "./dom.js";

const MOST_PIXELS = 2 ** 23;
const QUALITY = 0.9;
const SOURCES = {
  camera: { method: "getUserMedia", video: { width: { ideal: 1280 }, height: { ideal: 720 } } },
  screen: { method: "getDisplayMedia", video: true },
};

// Resolves to a stream, or rejects with words for the user.
export async function openCapture(source) {
  const { method, video } = SOURCES[source];
  if (!isSecureContext) {
    throw new Error(`To use the ${source}, a browser needs this page on localhost or over HTTPS.`);
  }
  if (!navigator.mediaDevices?.[method]) throw new Error(`This browser cannot share the ${source}.`);
  try {
    return await navigator.mediaDevices[method]({ video, audio: false });
  } catch (error) {
    const known = {
      NotAllowedError: `Permission to use the ${source} was not given. Allow it, and try again.`,
      NotFoundError: `No ${source} was found.`,
      NotReadableError: `The ${source} could not be started. Another program may be using it.`,
    };
    throw new Error(known[error.name] ?? `The ${source} could not be started: ${error.message}`);
  }
}

export function closeCapture(stream) {
  for (const track of stream.getTracks()) track.stop();
}

// What the preview shows now, as a data URL.
export function takeFrame() {
  const { videoWidth: width, videoHeight: height } = page.preview;
  const scale = Math.min(Math.sqrt(MOST_PIXELS / (width * height)), 1);
  const canvas = Object.assign(element("canvas"), { width: width * scale, height: height * scale });
  canvas.getContext("2d").drawImage(page.preview, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", QUALITY);
}

export function fileOf(frame, name) {
  return new File([Uint8Array.from(atob(frame.split(",")[1]), (letter) => letter.charCodeAt(0))], name);
}
