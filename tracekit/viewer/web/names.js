// Shortening names so that they still differ, and searching them.

/** The end of a name tells as much as its start, so the middle gives way. */
export function shortened(text, most) {
  if (text.length <= most) return text;
  const head = Math.ceil((most - 1) / 2);
  return `${text.slice(0, head)}…${text.slice(text.length - (most - 1 - head))}`;
}

/** Each name in about `most` characters. Those that would look alike show where they part. */
export function toldApart(names, most) {
  const sorted = [...new Set(names)].sort();
  const shared = (name, other = "") => {
    let length = 0;
    while (length < name.length && name[length] === other[length]) length++;
    return length;
  };
  const whereItParts = (name, i) => {
    const parts = Math.max(shared(name, sorted[i - 1]), shared(name, sorted[i + 1]));
    const head = Math.floor(most / 3);
    const from = Math.max(parts - head, head);
    const rest = name.slice(from, from + most - head);
    const tail = from + rest.length < name.length ? "…" : "";
    return name.slice(0, head) + (from > head ? "…" : "") + rest + tail;
  };
  let shown = sorted.map((name) => shortened(name, most));
  for (const longer of [whereItParts, (name) => name]) {
    const uses = new Map();
    for (const text of shown) uses.set(text, (uses.get(text) ?? 0) + 1);
    shown = shown.map((text, i) => (uses.get(text) > 1 ? longer(sorted[i], i) : text));
  }
  const byName = new Map(sorted.map((name, i) => [name, shown[i]]));
  return names.map((name) => byName.get(name));
}

/** Gives a module's path as reports show it. */
export const moduleNames = (trace) => (path) => trace.moduleNames.get(path) ?? path;

/** The search that finds this very name. A `*` in it stands for anything. */
export const exactly = (name) => `"${name}"`;

/**
 * A test of a row's texts, as `analysis/search.py` has it for the server: every word must be in one
 * of them, and a search in quotes must be the whole of one.
 */
export function matcher(search) {
  const tight = (text) => text.toLowerCase().replaceAll(", ", ",");
  const wanted = tight(search.trim());
  const [, whole] = wanted.match(/^"(.*)"$/s) ?? [];
  const words = wanted.split(/\s+/);
  const pieces = whole?.split("*");
  return (...given) => {
    const texts = given.filter((text) => text).map(tight);
    if (pieces) return texts.some((text) => consistsOf(text, pieces));
    return words.every((word) => texts.some((text) => text.includes(word)));
  };
}

/** Whether the text is these pieces in order, with anything between them. */
function consistsOf(text, [first, ...rest]) {
  if (!rest.length) return text === first;
  let from = first.length;
  for (const piece of rest.slice(0, -1)) {
    const found = text.indexOf(piece, from);
    if (found < 0) return false;
    from = found + piece.length;
  }
  return text.startsWith(first) && text.slice(from).endsWith(rest.at(-1));
}
