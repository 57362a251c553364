// Numbers, sizes and times in words.

export const number = (n) => n.toLocaleString("en");
export const count = (n, thing) => `${number(n)} ${thing}${n === 1 ? "" : "s"}`;
export const rough = (n) => n.toLocaleString("en", n >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
export const rtt = (ms) => (ms === null ? "" : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`);
export const moment = (at) => new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export function memory(mib) {
  if (mib < 1024) return `${mib} MiB`;
  return mib < 2 ** 20 ? `${rough(mib / 1024)} GiB` : `${rough(mib / 2 ** 20)} TiB`;
}

export function age(at) {
  const minutes = Math.floor((Date.now() / 1000 - at) / 60);
  if (minutes < 1) return "under 1 min";
  if (minutes < 120) return `${minutes} min`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} days`;
}

export function bytes(size) {
  return size < 2 ** 20 ? `${rough(size / 1024)} KiB` : memory(Math.round(size / 2 ** 20));
}

export function duration(seconds) {
  if (seconds < 120) return `${rough(seconds)} s`;
  return seconds < 7200 ? `${rough(seconds / 60)} min` : `${rough(seconds / 3600)} h`;
}

// What a job or an attempt has reserved.
export function size({ cpu, memory_mib, gpu, nodes }) {
  const each = [count(cpu, "CPU"), memory(memory_mib), gpu && count(gpu, "GPU")].filter(Boolean).join(", ");
  return nodes > 1 ? `${number(nodes)} nodes, each with ${each}` : each;
}

// The first few of `total` names.
export function some(names, total = names.length, most = 4) {
  const shown = names.slice(0, most);
  return shown.join(", ") + (total > shown.length ? ` and ${number(total - shown.length)} more` : "");
}

// The agent's messages have no full stop. One may begin with a name, so only a plain word gets a capital.
export function sentence(text) {
  const begun = /^(an?|it|no|our|the|there|this|that)\b[ ']/.test(text) ? text[0].toUpperCase() + text.slice(1) : text;
  return /[.?!]$/.test(begun) ? begun : `${begun}.`;
}

// As Map.groupBy, which the browsers of long-lived Linux releases lack.
export function grouped(items, keyOf) {
  const groups = new Map(items.map((item) => [keyOf(item), []]));
  for (const item of items) groups.get(keyOf(item)).push(item);
  return groups;
}
