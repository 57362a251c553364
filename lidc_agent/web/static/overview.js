// The first view: who is up, who is busy, and what is stuck.

import { get } from "./api.js";
import { STANDINGS, details, isUp, standing } from "./cluster.js";
import { badge, card, empty, h, paint } from "./dom.js";
import { age, count, memory, number } from "./format.js";
import { drawMap } from "./map.js";

const SHOWN = 6;
const total = (list, amount) => list.reduce((sum, one) => sum + amount(one), 0);

function some(names) {
  return names.slice(0, 4).join(", ") + (names.length > 4 ? ", …" : "");
}

function tile(label, value, note, href, alarm) {
  const content = [h("span.label", null, label), h("strong", null, value), h("span.muted", null, note)];
  return h(`${href ? "a" : "div"}.card.tile${alarm ? ".alarm" : ""}`, { href, "data-tile": label }, content);
}

function tiles(peers, mine, activity) {
  const present = peers.filter((peer) => peer.state !== "left");
  const of = (...kinds) => present.filter((peer) => kinds.includes(standing(peer))).length;
  const missing = present.length - present.filter(isUp).length;
  const stuck = activity && total(activity.holdups, (one) => one.stuck * one.jobs);
  const up = [number(present.length - missing), h("small", null, ` of ${number(present.length)}`)];
  return [
    tile("Clusters up", up, missing ? `${number(missing)} down or not answering` : "all are answering", "#clusters", missing),
    tile("Busy clusters", number(of("busy", "full")), `${number(of("full"))} full, ${number(of("busy"))} in use`, "#clusters"),
    activity
      ? [
          tile("Running", number(activity.running), `jobs of our users; ${number(mine.Running)} yours`, "#jobs"),
          tile("Waiting", number(activity.pending), `jobs of our users; ${number(mine.Pending)} yours`, "#jobs"),
          tile("Stuck", number(stuck), stuck ? "someone has to act" : "nothing needs you", null, stuck),
        ]
      : [
          tile("Running", number(mine.Running), "of your jobs", "#jobs"),
          tile("Waiting", number(mine.Pending), "of your jobs", "#jobs"),
          tile("Completed", number(mine.Completed), `and ${number(mine.Failed)} failed`, "#jobs"),
        ],
  ];
}

function item(mark, title, ...lines) {
  return h("li", null, h("div.line", null, h("b", null, title), mark), lines.map((line) => line && h("div.muted", null, line)));
}

function attention(peers, activity) {
  const holdup = (one) =>
    item(
      badge(one.stuck ? "down" : "full", one.stuck ? "Stuck" : "Waiting"),
      `${count(one.jobs, "job")} of ${one.app}`,
      `${one.reason[0].toUpperCase()}${one.reason.slice(1)}.`,
      [`Oldest: ${age(one.since)}`, some(one.clusters)].filter(Boolean).join(" · "),
    );
  const absent = ["down", "suspect"].map((kind) => {
    const names = peers.filter((peer) => standing(peer) === kind).map((peer) => peer.cluster);
    return names.length > 0 && item(badge(kind, STANDINGS[kind]), count(names.length, "cluster"), some(names));
  });
  const holdups = activity?.holdups ?? [];
  const items = [
    ...(activity?.problems ?? []).map((text) => item(badge("down", "Problem"), "This agent", text)),
    ...holdups.filter((one) => one.stuck).map(holdup),
    ...absent,
    ...holdups.filter((one) => !one.stuck).map(holdup),
  ].filter(Boolean);
  if (items.length) return h("ul.items", null, items);
  return empty(activity ? "Every cluster answers, and no job is held up." : "Every cluster answers.");
}

function guests(loads) {
  const busiest = [...loads].sort((a, b) => b.held.cpu - a.held.cpu);
  const row = ({ org, jobs, held }) =>
    h("div.line", null, h("b", null, org), h("span.muted", null, `${count(jobs, "job")}, ${count(held.cpu, "CPU")}, ${memory(held.memory_mib)}`));
  return loads.length > 0 && [
    h("h3", null, "Running here"),
    busiest.slice(0, SHOWN).map(row),
    loads.length > SHOWN && h("div.muted", null, `and ${count(loads.length - SHOWN, "more org")}`),
  ];
}

function legend(peers, flows) {
  const kinds = Object.keys(STANDINGS).filter((kind) => kind !== "left" && peers.some((peer) => standing(peer) === kind));
  return [
    kinds.reverse().map((kind) => h("span", null, h(`i.key.${kind}`), STANDINGS[kind])),
    h("span", null, h("i.key.own"), "This agent"),
    h("span", null, h("i.key.outline"), "Group"),
    flows && h("span", null, h("i.key.flow"), "Our jobs"),
  ];
}

export function overview(me) {
  const [top, map, keys, alerts, panel] = [h("div.tiles"), h("div"), h("div.legend"), h("div.alerts"), h("div")];
  const search = h("input", { type: "search", placeholder: "Find a cluster or an app", "aria-label": "Find on the map", oninput: () => draw() });
  let chosen = me.agent;
  let seen;

  function draw() {
    if (!seen) return;
    const { peers, groups, mine, activity } = seen;
    const granted = activity?.granted ?? {};
    const peer = peers.find((one) => one.cluster === chosen);
    const choose = (name) => ((chosen = name), draw());
    // Round trips change at every look, and do not show here.
    const steady = peers.map((one) => ({ ...one, rtt_ms: null }));
    paint(top, [steady, mine, activity], () => tiles(peers, mine, activity));
    paint(map, [steady, groups, granted, chosen, search.value], () =>
      drawMap(peers, groups, { agent: me.agent, granted, chosen, choose, search: search.value }),
    );
    paint(keys, [steady, granted], () => legend(peers, Object.keys(granted).some((name) => name !== me.agent)));
    paint(alerts, [steady, activity, activity?.holdups.map((one) => age(one.since))], () => attention(peers, activity));
    paint(panel, [peer, activity], () =>
      peer && card(chosen, null, h("div.body", null, details(peer, me.agent, granted[chosen]), chosen === me.agent && activity && guests(activity.running_here))),
    );
  }

  async function load() {
    const [peers, groups, jobs, activity] = await Promise.all([
      get("/v1/peers"),
      get("/v1/groups"),
      get("/v1/jobs?limit=1"),
      me.admin ? get("/v1/activity") : null,
    ]);
    return () => {
      seen = { peers: peers.clusters, groups: groups.groups, mine: jobs.counts, activity };
      draw();
    };
  }

  const side = h("div.stack", null, card("Needs attention", null, alerts), panel);
  return { element: h("div.stack", null, top, h("div.split", null, card("Overlay", search, map, keys), side)), load };
}
