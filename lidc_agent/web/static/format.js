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
