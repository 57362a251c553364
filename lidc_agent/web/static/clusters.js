// Every cluster in a table, those in trouble first.

import { get } from "./api.js";
import { STANDINGS, chips, isUp, matches, meter, sharing, standing, standingBadge } from "./cluster.js";
import { card, empty, h, paint, table } from "./dom.js";
import { memory, number, rtt } from "./format.js";

const MAX_ROWS = 300;
const MAX_APPS = 5;
const HEADINGS = ["Cluster", "State", ">Round trip", "Group", ">Nodes", "CPUs", "Memory", "GPUs", "Jobs pass", "Apps"];
const urgency = (peer) => Object.keys(STANDINGS).indexOf(standing(peer));

function row(peer, agent) {
  const own = peer.cluster === agent;
  const more = peer.apps.length - MAX_APPS;
  return h(
    "tr",
    null,
    h("td.whole", null, h("b", { title: peer.key }, peer.cluster), peer.caution && h("div.caution", null, peer.caution)),
    h("td", null, standingBadge(peer)),
    h("td.number", null, own ? "this agent" : isUp(peer) && rtt(peer.rtt_ms)),
    h("td.muted.whole", null, peer.group),
    h("td.number", null, peer.nodes),
    h("td", null, meter(peer, "cpu")),
    h("td", null, meter(peer, "memory_mib", memory)),
    h("td", null, meter(peer, "gpu")),
    h("td.muted.whole", null, !own && sharing(peer)),
    h("td", { title: peer.apps.join(", ") }, chips([...peer.apps.slice(0, MAX_APPS), ...(more > 0 ? [`+${more}`] : [])])),
  );
}

export function clusters(me) {
  const list = h("div");
  const search = h("input", { type: "search", placeholder: "Name, group, state or app", "aria-label": "Filter clusters", oninput: () => draw() });
  let peers = [];

  function draw() {
    const found = peers.filter((peer) => matches(peer, search.value)).sort((a, b) => urgency(a) - urgency(b));
    const note = `${number(Math.min(found.length, MAX_ROWS))} of ${number(peers.length)}. Amounts are of a cluster's emptiest node, and are heard only within a zone.`;
    paint(list, found, () =>
      found.length
        ? [table(HEADINGS, found.slice(0, MAX_ROWS).map((peer) => row(peer, me.agent))), h("p.foot", null, note)]
        : empty("No cluster matches."),
    );
  }

  async function load() {
    const seen = await get("/v1/peers");
    return () => ((peers = seen.clusters), draw());
  }

  return { element: card("Clusters", search, list), load };
}
