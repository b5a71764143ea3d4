// What outlasts a reload. Text is in the tab's session storage, and files are in IndexedDB under their uuids.

const STORES = ["files", "used"];
const HOUR_MS = 3600_000;
const KEPT_MS = 24 * HOUR_MS; // the files of a tab that was closed are deleted after this

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}

// Returns whether the browser took it.
export function remember(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

let opening;
let held = new Map(); // this tab's files

// Calls `act` with the store of files, and that of the times when each was last in use.
async function transact(act) {
  const database = await (opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("foveal");
    request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  }));
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(STORES, "readwrite");
    act(...STORES.map((name) => transaction.objectStore(name)));
    transaction.oncomplete = () => resolve();
    transaction.onabort = () => reject(transaction.error);
  });
}

// Resolves to a map of the files that are still there, and deletes those that no tab has used for long.
export async function recallFiles(uuids) {
  await transact((files, used) => {
    for (const uuid of uuids) {
      files.get(uuid).onsuccess = ({ target }) => target.result && held.set(uuid, target.result);
    }
    used.openCursor().onsuccess = ({ target: { result: cursor } }) => {
      if (!cursor) return;
      if (held.has(cursor.key)) cursor.update(Date.now());
      else if (cursor.value < Date.now() - KEPT_MS) forget(cursor.key, files, used);
      cursor.continue();
    };
  }).catch(() => {}); // the caller names the files that are missing
  return held;
}

// Makes this map the tab's files. Rejects if the browser does not take the new ones.
export async function rememberFiles(wanted) {
  const dropped = [...held.keys()].filter((uuid) => !wanted.has(uuid));
  const added = [...wanted].filter(([uuid]) => !held.has(uuid));
  held = wanted;
  for (const uuid of dropped) transact((...stores) => forget(uuid, ...stores)).catch(() => {});
  await Promise.all(added.map(keep));
}

const forget = (uuid, ...stores) => stores.forEach((store) => store.delete(uuid));

function keep([uuid, file]) {
  return transact((files, used) => {
    used.put(Date.now(), uuid);
    files.count(uuid).onsuccess = ({ target }) => target.result || files.put(file, uuid);
  });
}

// This also puts back what another tab deleted while this one slept.
setInterval(() => Promise.allSettled([...held].map(keep)), HOUR_MS);
