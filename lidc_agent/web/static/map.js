// The overlay as a picture. Groups lie as far apart as their round trips, and a group's clusters side by side.

import { STANDINGS, matches, used } from "./cluster.js";
import { h } from "./dom.js";
import { rtt } from "./format.js";

// Below this width in pixels, the map stands upright.
const NARROW = 560;
const NAME_PX = 12;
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

function arrange(groups, unplaced, spacing, length, breadth) {
  const circle = (group) => {
    const seats = group.peers.map((_, index) => seat(index, group.peers.length).map((n) => n * spacing));
    const r = Math.max(...seats.map((xy) => Math.hypot(...xy))) + 0.62 * spacing;
    return { ...group, seats, r, x: group.x_ms, y: group.y_ms };
  };
  const circles = groups.map(circle);
  const margin = 2 * Math.max(0, ...circles.map((c) => c.r)) + 50;
  const across = (key) => Math.max(...groups.map((g) => g[key])) - Math.min(...groups.map((g) => g[key]));
  const fitting = Math.min((length - margin) / across("x_ms"), (breadth - margin) / across("y_ms"));
  const perMs = groups.length > 1 ? Math.min(Math.max(fitting, 0.5), 20) : 0;
  for (const c of circles) [c.x, c.y] = [c.x * perMs, c.y * perMs];
  spread(circles, Math.min(18, spacing));
  if (unplaced.length) {
    const rest = circle({ name: "not yet measured", peers: unplaced, loose: true });
    circles.push({ ...rest, x: circles.length ? extent(circles, "x")[1] + rest.r + 30 : 0, y: 0 });
  }
  return { circles, perMs };
}

function dot(peer, x, y, r, { agent, chosen, choose, search, letters, zoom, entry }) {
  const kind = peer.standing;
  const marks = [kind, peer.cluster === chosen && "chosen", search && !matches(peer, search) && "faded"];
  const share = used(peer);
  const ring = 2 * Math.PI * (r / 2);
  const name = peer.cluster.length > letters ? `${peer.cluster.slice(0, letters - 1)}…` : peer.cluster;
  return h(
    `g.node.${marks.filter(Boolean).join(".")}`,
    {
      key: peer.cluster,
      transform: `translate(${x} ${y})`,
      "data-cluster": peer.cluster,
      role: "option",
      "aria-selected": String(peer.cluster === chosen),
      tabindex: peer.cluster === entry ? 0 : -1,
      onClick: () => choose(peer.cluster),
    },
    h("title", null, `${peer.cluster}: ${STANDINGS[kind]}`),
    h(peer.cluster === agent ? "circle.halo.own" : "circle.halo", { r: r + Math.max(2.2, r / 4) }),
    h("circle.body", { r }),
    kind === "busy" &&
      h("circle.share", { r: r / 2, "stroke-width": r, "stroke-dasharray": `${share * ring} ${ring}`, transform: "rotate(-90)" }),
    kind === "down" && h("path.cross", { d: `M${-r / 2.4} ${-r / 2.4}L${r / 2.4} ${r / 2.4}M${r / 2.4} ${-r / 2.4}L${-r / 2.4} ${r / 2.4}` }),
    letters > 0 && h("text.name", { y: r + 8 + NAME_PX * zoom, "font-size": NAME_PX * zoom }, name),
  );
}

// Names the largest groups first, and leaves out a name that would lie on another name or group.
function groupNames(circles, size, spelt, [left, , width]) {
  const taken = [];
  const isFree = (box, own) =>
    !taken.some((t) => Math.abs(t.x - box.x) < t.half + box.half + 4 && Math.abs(t.y - box.y) < size * 1.2) &&
    !circles.some((c) => c !== own && Math.hypot(Math.max(0, Math.abs(c.x - box.x) - box.half), c.y - box.y) < c.r + size / 2);
  return [...circles].sort((a, b) => b.r - a.r).slice(0, 60).map((c) => {
    const text = (spelt && !c.loose ? "group " : "") + c.name.slice(0, 24);
    const half = text.length * size * 0.29;
    const x = Math.max(left + half + 4, Math.min(c.x, left + width - half - 4));
    const places = [-1, 1].map((side) => ({ x, y: c.y + side * (c.r + size * 0.75), half }));
    const box = places.find((place) => isFree(place, c));
    if (box) taken.push(box);
    return box && h("text.group-name", { x: box.x, y: box.y + size * 0.35, "font-size": size }, text);
  });
}

function ruler(perMs, x, y, zoom) {
  const ms = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].find((step) => step * perMs >= 50 * zoom);
  return ms && h(
    "g.ruler",
    null,
    h("path", { d: `M${x} ${y - 4}v4h${ms * perMs}v-4` }),
    h("text", { x, y: y - 9 * zoom, "font-size": 11 * zoom }, `about ${rtt(ms)}`),
  );
}

// The map is one stop for the Tab key. The arrows then go through the clusters that match the search.
function moveBy(event, names, choose) {
  const at = names.indexOf(event.target.dataset.cluster);
  const steps = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: -1, Enter: at, " ": at };
  if (!Object.hasOwn(steps, event.key) || !names.length || event.altKey || event.metaKey) return;
  const name = names.at(steps[event.key] % names.length);
  event.preventDefault();
  event.currentTarget.querySelector(`[data-cluster="${CSS.escape(name)}"]`).focus();
  choose(name);
}

export function drawMap(peers, groups, options) {
  const present = new Map(peers.filter((peer) => peer.state !== "left").map((peer) => [peer.cluster, peer]));
  const placed = groups
    .map((group) => ({ ...group, peers: group.clusters.map((name) => present.get(name)).filter(Boolean) }))
    .filter((group) => group.peers.length);
  const seated = new Set(placed.flatMap((group) => group.clusters));
  const named = present.size <= NAMED_UP_TO;
  const { width } = options;
  const isUpright = width < NARROW;
  const usualHeight = isUpright ? (present.size <= 4 ? 340 : 560) : Math.max(360, Math.min(640, innerHeight - 330));
  const spacing = named ? (present.size <= 8 && !isUpright ? 130 : 96) : Math.max(9, Math.min(40, Math.sqrt((width * usualHeight) / present.size) / 3));
  const unplaced = [...present.values()].filter((peer) => !seated.has(peer.cluster));
  const { circles, perMs } = arrange(placed, unplaced, spacing, ...(isUpright ? [usualHeight, width] : [width, usualHeight]));
  if (isUpright) for (const c of circles) [c.x, c.y] = [c.y, c.x];

  const [[left, right], [top, bottom]] = [extent(circles, "x"), extent(circles, "y")];
  // Units of the picture for each pixel. An upright map grows taller in place of shrinking.
  const zoom = Math.max(1, (right - left + (isUpright ? 16 : 70)) / width, isUpright ? 0 : (bottom - top + 56) / usualHeight);
  const height = isUpright ? (bottom - top) / zoom + 90 : usualHeight;
  const box = [(left + right - width * zoom) / 2, (top + bottom - height * zoom) / 2, width * zoom, height * zoom];
  // Names keep their size, so fewer of their letters fit as the map shrinks.
  const fitting = Math.floor(spacing / (0.54 * NAME_PX * zoom));
  const letters = named && fitting >= 7 ? fitting : 0;
  const spots = circles.flatMap((c) => c.peers.map((peer, n) => ({ peer, x: c.x + c.seats[n][0], y: c.y + c.seats[n][1] - 6 * named })));
  const names = spots.filter(({ peer }) => matches(peer, options.search)).map(({ peer }) => peer.cluster);
  const entry = names.includes(options.chosen) ? options.chosen : names[0];
  const own = spots.find((spot) => spot.peer.cluster === options.agent);
  const jobsAt = (spot) => options.granted[spot.peer.cluster] ?? 0;
  const flows = spots.filter((spot) => own && spot !== own && jobsAt(spot)).sort((a, b) => jobsAt(b) - jobsAt(a));
  return h(
    "svg.map",
    {
      viewBox: box.join(" "),
      role: "listbox",
      "aria-label": "The overlay's clusters by round-trip time. The arrow keys choose one.",
      onKeydown: (event) => moveBy(event, names, options.choose),
    },
    circles.map((c) => h(c.loose ? "circle.group.loose" : "circle.group", { cx: c.x, cy: c.y, r: c.r }, h("title", null, `Group ${c.name}`))),
    flows.slice(0, MAX_FLOWS).map((to) => h("line.flow", { x1: own.x, y1: own.y, x2: to.x, y2: to.y })),
    groupNames(circles.filter((c) => c.loose || !letters || c.peers.length > 1), 11 * zoom, named, box),
    spots.map((spot) => dot(spot.peer, spot.x, spot.y, spacing * (named ? 0.15 : 0.37), { ...options, letters, zoom, entry })),
    ruler(perMs, box[0] + 16 * zoom, box[1] + box[3] - 14 * zoom, zoom),
  );
}
