// The first view: who is up, who is busy, and what is stuck.

import { get } from "./api.js";
import { STANDINGS, details, isUp } from "./cluster.js";
import { badge, card, empty, h, measured, searchBox } from "./dom.js";
import { age, count, memory, number, some } from "./format.js";
import { jobLink } from "./job.js";
import { drawMap } from "./map.js";
import { href } from "./route.js";

const SHOWN = 6;
const MAX_LINKS = 3;
const jobsIn = (state) => href("jobs", "", { state });

function tile(label, value, note, address, alarm) {
  const content = [h("span.label", null, label), h("strong", null, value), h("span.muted", null, note)];
  return h(`a.card.tile${alarm ? ".alarm" : ""}`, { href: address, "data-tile": label }, content);
}

function tiles({ peers, mine, activity, holdups }) {
  const present = peers.filter((peer) => peer.state !== "left");
  const of = (...kinds) => present.filter((peer) => kinds.includes(peer.standing)).length;
  const missing = present.length - present.filter(isUp).length;
  const stuck = holdups.filter((one) => one.stuck).reduce((sum, one) => sum + one.jobs, 0);
  const up = [number(present.length - missing), h("small", null, ` of ${number(present.length)}`)];
  const busy = [`${number(of("full"))} full`, `${number(of("busy"))} in use`, of("quota") && `${number(of("quota"))} at our quota`];
  const whose = (state) => (activity ? `jobs of our users; ${number(mine[state])} yours` : "of your jobs");
  return [
    tile("Clusters up", up, missing ? `${number(missing)} down or not answering` : "all are answering", "#clusters", missing),
    tile("Busy clusters", number(of("busy", "full", "quota")), busy.filter(Boolean).join(", "), "#clusters"),
    tile("Running", number(activity?.running ?? mine.Running), whose("Running"), jobsIn("Running")),
    tile("Waiting", number(activity?.pending ?? mine.Pending), whose("Pending"), jobsIn("Pending")),
    tile("Stuck", number(stuck), stuck ? "someone has to act" : "no job is stuck", jobsIn("Pending"), stuck),
    !activity && tile("Completed", number(mine.Completed), `and ${number(mine.Failed)} failed`, jobsIn("Completed")),
  ];
}

function item(key, mark, title, ...lines) {
  return h("li", { key }, h("div.line", null, h("b", null, title), mark), lines);
}

function holdup(one) {
  const cause = ({ cause, reason, clusters, cluster_count, example }) =>
    h(
      "div.cause",
      { "data-cause": cause },
      reason[0].toUpperCase() + reason.slice(1),
      clusters.length > 0 && [": ", h("span.muted.where", null, some(clusters, cluster_count))],
      example && h("div.muted.example", { title: example }, example),
    );
  const linked = one.job_ids.slice(0, MAX_LINKS);
  const rest = one.yours - linked.length;
  return item(
    [one.app, ...one.causes.map(({ cause }) => cause)].join(),
    badge(one.stuck ? "down" : "full", one.stuck ? "Stuck" : "Waiting"),
    `${count(one.jobs, "job")} of ${one.app}`,
    one.causes.map(cause),
    h("div.links", null, linked.map(jobLink), rest > 0 && h("a", { href: jobsIn(one.cause === "silent" ? "" : "Pending") }, `and ${number(rest)} more`)),
    h("div.muted", null, `Oldest: ${age(one.since)}`, one.yours < one.jobs && ` · ${number(one.jobs - one.yours)} of other users`),
  );
}

function attention({ peers, activity, holdups }) {
  const absent = ["down", "suspect"].map((kind) => {
    const names = peers.filter((peer) => peer.standing === kind).map((peer) => peer.cluster);
    return names.length > 0 && item(kind, badge(kind, STANDINGS[kind]), count(names.length, "cluster"), h("div.muted", null, some(names)));
  });
  const items = [
    ...(activity?.problems ?? []).map((text) => item(text, badge("down", "Problem"), "This agent", h("div.muted", null, text))),
    ...holdups.filter((one) => one.stuck).map(holdup),
    ...absent,
    ...holdups.filter((one) => !one.stuck).map(holdup),
  ].filter(Boolean);
  if (items.length) return h("ul.items", null, ...items);
  return empty(`Every cluster answers, and no job${activity ? "" : " of yours"} is held up.`);
}

function guests(loads) {
  const busiest = [...loads].sort((a, b) => b.held.cpu - a.held.cpu);
  const row = ({ org, jobs, held }) =>
    h(
      "div.line",
      { key: org },
      h("a", { href: href("here", "", { org }) }, org),
      h("span.muted", null, `${count(jobs, "job")}, ${count(held.cpu, "CPU")}, ${memory(held.memory_mib)}`),
    );
  return loads.length > 0 && [
    h("h3", null, "Running here"),
    busiest.slice(0, SHOWN).map(row),
    loads.length > SHOWN && h("a", { href: "#here" }, `and ${count(loads.length - SHOWN, "more org")}`),
  ];
}

function legend(peers, flows) {
  const kinds = Object.keys(STANDINGS).filter((kind) => kind !== "left" && peers.some((peer) => peer.standing === kind));
  return h(
    "div.legend",
    null,
    kinds.reverse().map((kind) => h("span", null, h(`i.key.${kind}`), STANDINGS[kind])),
    h("span", null, h("i.key.own"), "This agent"),
    h("span", null, h("i.key.outline"), "Group"),
    flows && h("span", null, h("i.key.flow"), "Our jobs"),
  );
}

export function overview(page) {
  const { agent, admin } = page.me;
  const setQuery = (changes) => page.setQuery(changes, { reload: false });
  const map = measured(page.redraw);

  async function load() {
    const [peers, groups, jobs, told] = await Promise.all([get("/v1/peers"), get("/v1/groups"), get("/v1/jobs?limit=1"), get(admin ? "/v1/activity" : "/v1/holdups")]);
    return { peers: peers.clusters, groups: groups.groups, mine: jobs.counts, activity: admin ? told : null, holdups: admin ? told.holdups : told };
  }

  function draw(seen, { query: { search = "", cluster } }) {
    const { peers, groups, activity } = seen;
    const granted = activity?.granted ?? {};
    const peer = peers.find((one) => one.cluster === cluster) ?? peers.find((one) => one.cluster === agent);
    const options = { agent, granted, search, chosen: peer.cluster, choose: (name) => setQuery({ cluster: name }) };
    const overlay = card(
      "Overlay",
      searchBox("Find a cluster or an app", search, (text) => setQuery({ search: text })),
      map((width) => drawMap(peers, groups, { ...options, width })),
      legend(peers, Object.keys(granted).some((name) => name !== agent)),
    );
    const chosen = card(peer.cluster, null, h("div.body", null, details(peer, agent, granted[peer.cluster]), peer.cluster === agent && activity && guests(activity.running_here)));
    // A link from another view names a cluster, which on a phone would be out of sight. The map gets its height first.
    const reveal = ({ el }) => cluster && setTimeout(() => el.scrollIntoView({ block: "nearest" }), 100);
    return h(
      "div.stack",
      null,
      h("div.tiles", null, tiles(seen)),
      h(
        "div.split",
        null,
        h("div.attention", null, card("Needs attention", null, h("div.alerts", null, attention(seen)))),
        h("div.overlay", null, overlay),
        h("div.chosen-cluster", { onVnodeMounted: reveal }, chosen),
      ),
    );
  }

  return { load, draw, everyMs: () => 2000 };
}
