// The chats in the browser's IndexedDB. Each field and each turn is a record of its own, so a
// keystroke writes little, and two tabs that change different things keep both changes.

export const VERSION = 1; // of the database, and of an exported chat

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request[request instanceof IDBRequest ? "onerror" : "onabort"] = () => reject(request.error);
  });

async function connect() {
  const request = indexedDB.open("quickset", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("fields", { keyPath: ["id", "name"] });
    request.result.createObjectStore("turns"); // by [id, index]
  };
  const database = await settled(request);
  database.onversionchange = () => database.close(); // for a newer page in another tab
  return database;
}

const database = connect();

/** All of `work` takes effect, or none. */
async function transact(mode, work) {
  const transaction = (await database).transaction(["fields", "turns"], mode);
  const stores = ["fields", "turns"].map((name) => transaction.objectStore(name));
  const worked = work(...stores, transaction).catch((error) => {
    if (!transaction.error) transaction.abort();
    throw transaction.error ?? error;
  });
  return (await Promise.all([worked, settled(transaction)]))[0];
}

const from = (id, index = 0) => IDBKeyRange.bound([id, index], [id, []]);

function put(store, id, fields) {
  for (const [name, value] of Object.entries(fields)) store.put({ id, name, value });
}

/** Of every chat, by its id. */
export const readFields = () =>
  transact("readonly", async (fields) => {
    const chats = new Map();
    for (const { id, name, value } of await settled(fields.getAll())) {
      chats.set(id, { ...chats.get(id), [name]: value });
    }
    return chats;
  });

export const readTurns = (id) =>
  transact("readonly", async (fields, turns) => ({
    revision: (await settled(fields.get([id, "revision"])))?.value ?? 0,
    turns: await settled(turns.getAll(from(id))),
  }));

export const writeFields = (id, changes) =>
  transact("readwrite", async (fields, _, transaction) => {
    put(fields, id, changes);
    transaction.commit(); // at once, so that it outlives a reload
  });

/** Replaces the turns from `first` on. Gives false if another tab has written since `revision`. */
export const writeTurns = (id, revision, all, first, changes) =>
  transact("readwrite", async (fields, turns) => {
    if (revision !== ((await settled(fields.get([id, "revision"])))?.value ?? 0)) return false;
    turns.delete(from(id, first));
    for (let index = first; index < all.length; index++) turns.put(all[index], [id, index]);
    put(fields, id, { ...changes, revision: revision + 1 });
    return true;
  });

export const erase = (id) =>
  transact("readwrite", async (fields, turns) => {
    for (const store of [fields, turns]) store.delete(from(id));
  });
