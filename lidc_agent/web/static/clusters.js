// Every cluster in a table, those in trouble first.

import { get } from "./api.js";
import { STANDINGS, appChip, isUp, matches, meter, standingBadge } from "./cluster.js";
import { card, empty, h, searchBox, table } from "./dom.js";
import { memory, number, rtt } from "./format.js";
import { href } from "./route.js";

const MAX_ROWS = 300;
const MAX_APPS = 5;
const urgency = (peer) => Object.keys(STANDINGS).indexOf(peer.standing);
const address = (peer) => href("overview", "", { cluster: peer.cluster });

function apps(peer) {
  const more = peer.offers.length - MAX_APPS;
  const rest = more > 0 && h("a.chip", { href: address(peer) }, `${number(more)} more`);
  return peer.offers.length > 0 && h("span.chips", null, peer.offers.slice(0, MAX_APPS).map(appChip), rest);
}

function columns(agent) {
  const isOwn = (peer) => peer.cluster === agent;
  return [
    { title: "Cluster", kind: "first.whole", cell: (peer) => h("a", { href: address(peer), title: peer.key }, h("b", null, peer.cluster)) },
    { title: "State", kind: "state", cell: standingBadge },
    { title: "Round trip", kind: "number", cell: (peer) => (isOwn(peer) ? "this agent" : isUp(peer) && rtt(peer.rtt_ms)) },
    { title: "Group", kind: "muted.whole", cell: (peer) => peer.group },
    { title: "Nodes", kind: "number", cell: (peer) => peer.nodes },
    { title: "CPUs", cell: (peer) => meter(peer, "cpu") },
    { title: "Memory", cell: (peer) => meter(peer, "memory_mib", memory) },
    { title: "GPUs", cell: (peer) => meter(peer, "gpu") },
    { title: "Jobs", kind: "sharing", cell: (peer) => !isOwn(peer) && h(peer.caution ? "span.brief.caution" : "span.brief.muted", { title: peer.sharing }, peer.sharing) },
    { title: "Apps", kind: "apps", cell: apps },
  ];
}

export function clusters(page) {
  function draw(peers, { query: { search = "" } }) {
    const found = peers.filter((peer) => matches(peer, search)).sort((a, b) => urgency(a) - urgency(b));
    const shown = found.slice(0, MAX_ROWS);
    const note =
      `${number(shown.length)} of ${number(peers.length)}. Jobs says whether we send jobs there, and accept theirs. ` +
      "A tick marks an app that you may run there; open a cluster for the reasons. " +
      "Amounts are of its emptiest node, up to our quota, and are heard only within a zone.";
    const row = (peer) => ({ key: `${peer.cluster} ${peer.key}`, "data-cluster": peer.cluster });
    return card(
      "Clusters",
      searchBox("Name, group, state or app", search, (text) => page.setQuery({ search: text }, { reload: false })),
      found.length ? [table("stacks", columns(page.me.agent), shown, row), h("p.foot", null, note)] : empty("No cluster matches."),
    );
  }

  return { load: async () => (await get("/v1/peers")).clusters, draw, everyMs: () => 2000 };
}
