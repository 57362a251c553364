// One cluster: how it stands, and what it has. The agent decides both, as it does for `lidc peers`.

import { badge, facts, h } from "./dom.js";
import { count, grouped, memory, number, rtt } from "./format.js";

// In the order in which an admin wants to hear of them.
export const STANDINGS = {
  down: "Down",
  suspect: "Not answering",
  paused: "Paused",
  quota: "Quota used up",
  full: "Full",
  busy: "In use",
  idle: "Has room",
  closed: "Closed to us",
  far: "Up, in another zone",
  left: "Left",
};

export const isUp = (peer) => peer.state === "alive";
export const used = ({ size, free }) => Math.max(...["cpu", "memory_mib"].map((key) => (size?.[key] ? 1 - free[key] / size[key] : 0)));
export const standingBadge = (peer) => badge(peer.standing, peer.standing === "far" ? "Up" : STANDINGS[peer.standing]);
const appName = (offer) => offer.name + (offer.version ? `@${offer.version}` : "");

export function matches(peer, text) {
  const words = [peer.cluster, peer.group, STANDINGS[peer.standing], ...peer.offers.map(appName)].join("\n").toLowerCase();
  return words.includes(text.trim().toLowerCase());
}

function mayRun(offer) {
  if (offer.may_run === null) return "not known until a job may go there";
  return offer.may_run ? "you may run it" : offer.reason;
}

export function appChip(offer) {
  const [kind, mark] = offer.may_run === null ? ["unknown", "?"] : offer.may_run ? ["yes", "✓"] : ["no", "✕"];
  return h(`span.chip.${kind}`, { title: mayRun(offer) }, h("i", { role: "img", "aria-label": mayRun(offer) }, mark), appName(offer));
}

// Room that we cannot have is not shown.
export function meter(peer, key, words = number) {
  if (!["idle", "busy", "full"].includes(peer.standing) || !peer.size?.[key]) return null;
  const [free, size] = [peer.free[key], peer.size[key]];
  const bar = h(`i.${free ? "busy" : "full"}`, { style: { width: `${100 * (1 - free / size)}%` } });
  return h("span.meter", null, h("span.track", null, bar), `${words(free)} of ${words(size)} free`);
}

export function details(peer, agent, granted) {
  const apps = [...grouped(peer.offers, mayRun)].map(([answer, offers]) =>
    h("div.offers", { key: answer }, h("span.chips", null, offers.map(appChip)), h("div.muted", null, answer)),
  );
  return facts([
    ["State", standingBadge(peer)],
    ["Round trip", peer.cluster === agent ? "this agent" : isUp(peer) && rtt(peer.rtt_ms)],
    ["Group", peer.group],
    ["Version", peer.version],
    ["Jobs", peer.cluster === agent ? peer.paused : peer.sharing],
    ["Quota", peer.used_quota],
    ["Our jobs", granted && number(granted)],
    ["Nodes", peer.nodes > 1 && `${count(peer.nodes, "node")}; below, the emptiest`],
    ["CPUs", meter(peer, "cpu")],
    ["Memory", meter(peer, "memory_mib", memory)],
    ["GPUs", meter(peer, "gpu")],
    ["Capacity", peer.standing === "far" && "heard only within its own zone"],
    ["Apps", apps.length ? apps : "none"],
  ]);
}
