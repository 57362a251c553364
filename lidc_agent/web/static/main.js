// The frame of the page: who is signed in, which view is shown, and whether it is up to date.
//
// A view is made by a function that takes `page`. Its `load(route)` fetches, its `draw(loaded, route)` describes the
// elements, and its `everyMs(loaded)` says how often to load for changes that the feed does not tell of.

import { Refused, Unanswered, get, signIn, signOut } from "./api.js";
import { batch } from "./batch.js";
import { clusters } from "./clusters.js";
import { dialog } from "./dialog.js";
import { empty, h } from "./dom.js";
import { sentence } from "./format.js";
import { here } from "./here.js";
import { jobs } from "./jobs.js";
import { keepFresh } from "./live.js";
import { overview } from "./overview.js";
import { currentRoute, href } from "./route.js";
import { usage } from "./usage.js";

const VIEWS = new Map(Object.entries({ overview, clusters, jobs, batch, here, usage }));
const TABS = { overview: "Overview", clusters: "Clusters", jobs: "Jobs", here: "Here", usage: "Usage" };
const RETRY_MS = 2000;

let view, fresh, isSignedOut;
// The last errors of the feed and of a load, the outcome of the last action, and the question that is being asked.
let feedError, loadError, outcome, asking;

const page = {
  me: null,
  redraw,

  // Changes the view's filters, with no new entry in the browser's history.
  setQuery(changes, { reload = true } = {}) {
    const { id, query } = currentRoute();
    history.replaceState(null, "", href(view.name, id, { ...query, ...changes }));
    redraw();
    if (reload) fresh.refresh();
  },

  // Runs an action, after the question if there is one. What the action returns or throws is shown.
  async act(question, action) {
    const values = question ? await ask(question) : {};
    if (!values) return;
    tell(question && { text: "Working…" });
    try {
      const text = await action(values);
      tell(text && { text });
    } catch (error) {
      const doubt = question && error instanceof Unanswered ? " It may or may not have done what you asked." : "";
      tell({ text: sentence(error.message) + doubt, isError: true });
    }
    fresh?.refresh();
  },
};

function tell(news) {
  outcome = news;
  redraw();
}

async function ask(question) {
  const values = await new Promise((answer) => {
    asking = { question, answer };
    redraw();
  });
  asking = null;
  redraw();
  return values;
}

function notSignedIn() {
  const how = h("p", null, "Run ", h("code", null, "lidc dashboard"), " and open the link that it prints.");
  const why = h("p.muted", null, "A link works once, within five minutes, and signs in one tab for 12 hours.");
  return h("section.card.notice", null, h("h2", null, "You are not signed in"), how, why);
}

function header(error) {
  const { me } = page;
  const current = view?.name === "batch" ? "jobs" : view?.name;
  const tab = ([name, label]) =>
    (name !== "here" || me.admin) && h("a", { href: href(name), "aria-current": name === current ? "page" : null }, label);
  const isLive = me && !error && view?.loaded;
  return h(
    "header",
    null,
    h("img", { src: "/dashboard/icon.svg", alt: "", width: 26, height: 26 }),
    h("h1", null, me?.agent ?? "lidc"),
    me && h("nav", null, Object.entries(TABS).map(tab)),
    h("span", { id: "user" }, me && me.user + (me.admin ? " · admin" : "")),
    h(`span.${error ? "stale" : isLive ? "live" : "quiet"}`, { id: "pulse", role: "status" }, error ? `${sentence(error.message)} This page may be out of date.` : isLive && "Live"),
    me && h("button.plain", { onClick: leave }, "Sign out"),
  );
}

function redraw() {
  const error = feedError ?? loadError;
  const content = isSignedOut ? notSignedIn() : view?.loaded ? view.draw(view.loaded, currentRoute()) : !error && empty("Loading…");
  const dismiss = h("button.close", { "aria-label": "Dismiss", onClick: () => tell(null) }, "×");
  const whole = h(
    "div",
    null,
    header(error),
    h(error ? "main.stale" : "main", { id: "view", key: view?.name ?? "none" }, content),
    h("div", { role: "alert" }, outcome && h(outcome.isError ? "div.outcome.caution" : "div.outcome", null, h("span", null, outcome.text), dismiss)),
    asking && dialog(asking.question, asking.answer),
  );
  Vue.render(whole, document.getElementById("page"));
}

function chooseView() {
  const wanted = currentRoute().view;
  const name = VIEWS.has(wanted) && (wanted !== "here" || page.me.admin) ? wanted : "overview";
  if (view?.name !== name) view = { name, ...VIEWS.get(name)(page) };
}

async function load(isOvertaken) {
  try {
    if (!page.me) {
      const me = await get("/v1/me");
      if (isOvertaken()) return 0;
      page.me = me;
      document.title = `${me.agent} · lidc`;
    }
    chooseView();
    const loading = view;
    const loaded = await loading.load(currentRoute());
    if (isOvertaken()) return 0;
    [loading.loaded, loadError] = [loaded, null];
    redraw();
    return loading.everyMs(loaded);
  } catch (error) {
    if (isOvertaken()) return 0;
    const isExpected = error instanceof Refused || error instanceof Unanswered;
    loadError = isExpected ? error : new Error("The page could not show the agent's answer.");
    if (!isExpected) console.error(error);
    if (error.status === 401) endSession();
    else redraw();
    return RETRY_MS;
  }
}

function heard(error) {
  if (error?.status === 401) return endSession();
  if (!error && !feedError) return;
  feedError = error;
  redraw();
}

function reset() {
  fresh?.stop();
  page.me = view = fresh = feedError = loadError = outcome = asking = isSignedOut = null;
}

function endSession() {
  reset();
  sessionStorage.removeItem("token");
  isSignedOut = true;
  redraw();
}

async function leave() {
  const withdrawing = signOut();
  endSession();
  await withdrawing.catch((error) => {
    const text = "This tab is signed out, but the agent could not be told. `lidc token rm` withdraws its token.";
    if (error.status !== 401) tell({ text, isError: true });
  });
}

async function start() {
  reset();
  redraw();
  try {
    await signIn();
  } catch (error) {
    endSession();
    return error.status === 401 || tell({ text: sentence(error.message), isError: true });
  }
  if (!sessionStorage.getItem("token")) return endSession();
  fresh = keepFresh(load, heard);
  fresh.refresh();
}

addEventListener("hashchange", () => {
  if (location.hash.startsWith("#sign-in=")) return start();
  outcome = null;
  if (page.me) chooseView();
  redraw();
  fresh?.refresh();
});
start();
