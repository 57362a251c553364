// The overlay as a picture. Groups lie as far apart as their round trips, and a group's clusters side by side.

import { STANDINGS, matches, standing, used } from "./cluster.js";
import { svg } from "./dom.js";
import { rtt } from "./format.js";

const WIDTH = 880;
const HEIGHT = 500;
const GOLDEN_ANGLE = Math.PI * (3 - Math.sqrt(5));
const NAMED_UP_TO = 24;
const MAX_FLOWS = 20;

// Where the n-th of a group lies, in spacings from its middle.
function seat(index, size) {
  if (size === 1) return [0, 0];
  if (size <= 6) {
    const [reach, angle] = [0.5 / Math.sin(Math.PI / size), (2 * Math.PI * index) / size];
    return size === 2 ? [index - 0.5, 0] : [reach * Math.sin(angle), -reach * Math.cos(angle)];
  }
  const reach = 0.62 * Math.sqrt(index + 0.5);
  return [reach * Math.cos(index * GOLDEN_ANGLE), reach * Math.sin(index * GOLDEN_ANGLE)];
}

// Pushes apart the circles that overlap, the smaller the further.
function spread(circles, gap) {
  for (let round = 0, moved = true; moved && round < Math.min(200, 2e7 / circles.length ** 2); round++) {
    moved = false;
    circles.forEach((one, index) => {
      for (let at = 0; at < index; at++) {
        const other = circles[at];
        const [dx, dy] = [one.x - other.x || Math.cos(index), one.y - other.y || Math.sin(index) / 4];
        const length = Math.hypot(dx, dy);
        const push = (one.r + other.r + gap - length) / length / (one.r + other.r);
        if (push <= 1e-4) continue;
        [one.x, one.y] = [one.x + dx * push * other.r, one.y + dy * push * other.r];
        [other.x, other.y] = [other.x - dx * push * one.r, other.y - dy * push * one.r];
        moved = true;
      }
    });
  }
}

function extent(circles, axis) {
  return [Math.min(...circles.map((c) => c[axis] - c.r)), Math.max(...circles.map((c) => c[axis] + c.r))];
}

function arrange(groups, unplaced, spacing) {
  const circle = (group) => {
    const seats = group.peers.map((_, index) => seat(index, group.peers.length).map((n) => n * spacing));
    const r = Math.max(...seats.map((xy) => Math.hypot(...xy))) + 0.62 * spacing;
    return { ...group, seats, r, x: group.x_ms, y: group.y_ms };
  };
  const circles = groups.map(circle);
  const margin = 2 * Math.max(0, ...circles.map((c) => c.r)) + 50;
  const across = (key) => Math.max(...groups.map((g) => g[key])) - Math.min(...groups.map((g) => g[key]));
  const fitting = Math.min((WIDTH - margin) / across("x_ms"), (HEIGHT - margin) / across("y_ms"));
  const perMs = groups.length > 1 ? Math.min(Math.max(fitting, 0.5), 20) : 0;
  for (const c of circles) [c.x, c.y] = [c.x * perMs, c.y * perMs];
  spread(circles, Math.min(18, spacing));
  if (unplaced.length) {
    const rest = circle({ name: "not yet measured", peers: unplaced, loose: true });
    circles.push({ ...rest, x: circles.length ? extent(circles, "x")[1] + rest.r + 30 : 0, y: 0 });
  }
  return { circles, perMs };
}

function dot(peer, x, y, r, { agent, chosen, choose, search, named }) {
  const kind = standing(peer);
  const marks = [kind, peer.cluster === chosen && "chosen", search && !matches(peer, search) && "faded"];
  const share = used(peer);
  const ring = 2 * Math.PI * (r / 2);
  const name = peer.cluster.length > 20 ? `${peer.cluster.slice(0, 19)}…` : peer.cluster;
  return svg(
    `g.node.${marks.filter(Boolean).join(".")}`,
    { transform: `translate(${x} ${y})`, "data-cluster": peer.cluster, onclick: () => choose(peer.cluster) },
    svg("title", null, `${peer.cluster}: ${STANDINGS[kind]}`),
    svg(peer.cluster === agent ? "circle.halo.own" : "circle.halo", { r: r + Math.max(2.2, r / 4) }),
    svg("circle.body", { r }),
    kind === "busy" &&
      svg("circle.share", { r: r / 2, "stroke-width": r, "stroke-dasharray": `${share * ring} ${ring}`, transform: "rotate(-90)" }),
    kind === "down" && svg("path.cross", { d: `M${-r / 2.4} ${-r / 2.4}L${r / 2.4} ${r / 2.4}M${r / 2.4} ${-r / 2.4}L${-r / 2.4} ${r / 2.4}` }),
    named && svg("text.name", { y: r + 20 }, name),
  );
}

// Names the largest groups first, and leaves out a name that would lie on another name or group.
function groupNames(circles, size, spelt) {
  const taken = [];
  const isFree = (box, own) =>
    !taken.some((t) => Math.abs(t.x - box.x) < t.half + box.half + 4 && Math.abs(t.y - box.y) < size * 1.2) &&
    !circles.some((c) => c !== own && Math.hypot(Math.max(0, Math.abs(c.x - box.x) - box.half), c.y - box.y) < c.r + size / 2);
  return [...circles].sort((a, b) => b.r - a.r).slice(0, 60).map((c) => {
    const text = (spelt && !c.loose ? "group " : "") + c.name.slice(0, 24);
    const places = [-1, 1].map((side) => ({ x: c.x, y: c.y + side * (c.r + size * 0.75), half: text.length * size * 0.29 }));
    const box = places.find((place) => isFree(place, c));
    if (box) taken.push(box);
    return box && svg("text.group-name", { x: box.x, y: box.y + size * 0.35, "font-size": size }, text);
  });
}

function ruler(perMs, x, y, zoom) {
  const ms = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].find((step) => step * perMs >= 50 * zoom);
  return ms && svg(
    "g.ruler",
    null,
    svg("path", { d: `M${x} ${y - 4}v4h${ms * perMs}v-4` }),
    svg("text", { x, y: y - 9 * zoom, "font-size": 11 * zoom }, `about ${rtt(ms)}`),
  );
}

export function drawMap(peers, groups, options) {
  const present = new Map(peers.filter((peer) => peer.state !== "left").map((peer) => [peer.cluster, peer]));
  const placed = groups
    .map((group) => ({ ...group, peers: group.clusters.map((name) => present.get(name)).filter(Boolean) }))
    .filter((group) => group.peers.length);
  const seated = new Set(placed.flatMap((group) => group.clusters));
  const named = present.size <= NAMED_UP_TO;
  const spacing = named ? (present.size <= 8 ? 130 : 92) : Math.max(9, Math.min(40, 215 / Math.sqrt(present.size)));
  const { circles, perMs } = arrange(placed, [...present.values()].filter((peer) => !seated.has(peer.cluster)), spacing);

  const [[left, right], [top, bottom]] = [extent(circles, "x"), extent(circles, "y")];
  const zoom = Math.max(1, (right - left + 70) / WIDTH, (bottom - top + 56) / HEIGHT);
  const box = [(left + right - WIDTH * zoom) / 2, (top + bottom - HEIGHT * zoom) / 2, WIDTH * zoom, HEIGHT * zoom];
  const spots = circles.flatMap((c) => c.peers.map((peer, n) => ({ peer, x: c.x + c.seats[n][0], y: c.y + c.seats[n][1] - 6 * named })));
  const own = spots.find((spot) => spot.peer.cluster === options.agent);
  const jobsAt = (spot) => options.granted[spot.peer.cluster] ?? 0;
  const flows = spots.filter((spot) => own && spot !== own && jobsAt(spot)).sort((a, b) => jobsAt(b) - jobsAt(a));
  return svg(
    "svg.map",
    { viewBox: box.join(" "), role: "img", "aria-label": "The overlay's clusters by round-trip time. The Clusters tab lists them." },
    circles.map((c) => svg(c.loose ? "circle.group.loose" : "circle.group", { cx: c.x, cy: c.y, r: c.r }, svg("title", null, `Group ${c.name}`))),
    flows.slice(0, MAX_FLOWS).map((to) => svg("line.flow", { x1: own.x, y1: own.y, x2: to.x, y2: to.y })),
    groupNames(circles.filter((c) => c.loose || !named || c.peers.length > 1), 11 * zoom, named),
    spots.map((spot) => dot(spot.peer, spot.x, spot.y, spacing * (named ? 0.15 : 0.37), { ...options, named })),
    ruler(perMs, box[0] + 16 * zoom, box[1] + box[3] - 14 * zoom, zoom),
  );
}
