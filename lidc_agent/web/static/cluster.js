// One cluster: how it stands, and what it has.

import { badge, facts, h } from "./dom.js";
import { count, memory, number, rtt } from "./format.js";

// In the order in which an admin wants to hear of them.
export const STANDINGS = {
  down: "Down",
  suspect: "Not answering",
  full: "Full",
  busy: "In use",
  idle: "Has room",
  far: "Up, in another zone",
  left: "Left",
};

export function standing(peer) {
  if (peer.state !== "alive") return { dead: "down", suspect: "suspect", left: "left" }[peer.state];
  if (!peer.size) return "far";
  if (peer.size.cpu && !peer.free.cpu) return "full";
  return peer.free.cpu < peer.size.cpu ? "busy" : "idle";
}

export const isUp = (peer) => peer.state === "alive";
export const used = (peer) => (isUp(peer) && peer.size?.cpu ? 1 - peer.free.cpu / peer.size.cpu : 0);
export const standingBadge = (peer) => badge(standing(peer), standing(peer) === "far" ? "Up" : STANDINGS[standing(peer)]);
export const chips = (names) => h("span.chips", null, names.map((name) => h("span.chip", null, name)));

export function matches(peer, text) {
  const words = [peer.cluster, peer.group, STANDINGS[standing(peer)], ...peer.apps].join("\n").toLowerCase();
  return words.includes(text.trim().toLowerCase());
}

export function sharing(peer) {
  if (peer.send && peer.accept) return "both ways";
  return peer.send ? "we send" : peer.accept ? "we accept" : "not allowed";
}

export function meter(peer, key, words = number) {
  if (!isUp(peer) || !peer.size?.[key]) return null;
  const [free, size] = [peer.free[key], peer.size[key]];
  const bar = h(`i.${free ? "busy" : "full"}`, { style: { width: `${100 * (1 - free / size)}%` } });
  return h("span.meter", null, h("span.track", null, bar), `${words(free)} of ${words(size)} free`);
}

export function details(peer, agent, granted) {
  return [
    facts([
      ["State", standingBadge(peer)],
      ["Caution", peer.caution],
      ["Round trip", peer.cluster === agent ? "this agent" : isUp(peer) && rtt(peer.rtt_ms)],
      ["Group", peer.group],
      ["Jobs pass", peer.cluster !== agent && sharing(peer)],
      ["Our jobs", granted && number(granted)],
      ["Nodes", peer.nodes > 1 && `${count(peer.nodes, "node")}; below, the emptiest`],
      ["CPUs", meter(peer, "cpu")],
      ["Memory", meter(peer, "memory_mib", memory)],
      ["GPUs", meter(peer, "gpu")],
      ["Capacity", standing(peer) === "far" && "heard only within its own zone"],
      ["Apps", peer.apps.length ? chips(peer.apps) : "none"],
    ]),
  ];
}
