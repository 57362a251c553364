// Which view is shown, and keeping it fresh.

import { Refused, get, signIn } from "./api.js";
import { clusters } from "./clusters.js";
import { h } from "./dom.js";
import { jobs } from "./jobs.js";
import { overview } from "./overview.js";
import { usage } from "./usage.js";

const EVERY_MS = 2000;
const VIEWS = new Map(Object.entries({ overview, clusters, jobs, usage }));
const byId = (id) => document.getElementById(id);

let me, view, timer;
let turn = 0;

function pulse(kind, text) {
  byId("pulse").className = kind;
  byId("pulse").textContent = text;
}

function signedOut() {
  me = view = undefined;
  sessionStorage.removeItem("token");
  byId("tabs").hidden = true;
  byId("user").textContent = "";
  pulse("", "");
  const how = h("p", null, "Run ", h("code", null, "lidc dashboard"), " and open the link that it prints.");
  const why = h("p.muted", null, "A link works once, within five minutes, and signs in one tab for 12 hours.");
  byId("view").replaceChildren(h("section.card.notice", null, h("h2", null, "You are not signed in"), how, why));
}

async function show() {
  await signIn();
  me ??= await get("/v1/me");
  const [wanted, ...rest] = location.hash.slice(1).split("/");
  const name = VIEWS.has(wanted) ? wanted : "overview";
  if (view?.name !== name) {
    view = { name, ...VIEWS.get(name)(me, refresh) };
    byId("view").replaceChildren(view.element);
    byId("agent").textContent = me.agent;
    byId("user").textContent = me.user + (me.admin ? " · admin" : "");
    byId("tabs").hidden = false;
    document.title = `${me.agent} · lidc`;
    for (const tab of byId("tabs").children) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  }
  // A view asks first and draws afterwards, so that a slow answer cannot overwrite a later one.
  return view.load(rest.join("/"));
}

async function refresh() {
  const mine = ++turn;
  clearTimeout(timer);
  try {
    const draw = await show();
    if (mine !== turn) return;
    draw();
    pulse("live", "Live");
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return signedOut();
    pulse("stale", error instanceof Refused ? error.message : "The agent is not answering; this may be out of date");
    if (!(error instanceof Refused)) console.warn(error);
  }
  timer = setTimeout(() => document.hidden || refresh(), view?.everyMs ?? EVERY_MS);
}

addEventListener("hashchange", () => {
  if (location.hash.startsWith("#sign-in=")) me = view = undefined;
  getSelection().removeAllRanges();
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
