// The user's jobs, a page at a time, and one of them in full.

import { Refused, call, get } from "./api.js";
import { badge, card, choices, empty, facts, h, paint, table } from "./dom.js";
import { age, moment, number } from "./format.js";

const PAGE = 50;
const LOG_BYTES = 65536;
const MAX_SAVED_BYTES = 256 * 2 ** 20;
const JOB_ID = /^[a-z2-7]{6}-[a-z2-7]{16}$/;
const KINDS = { Pending: "full", Running: "busy", Completed: "idle", Failed: "down", Cancelled: "left" };

const stateBadge = (job) => badge(KINDS[job.state], job.state + (job.provisional ? " (provisional)" : ""));
const link = (id) => h("a.id", { href: `#jobs/${id}` }, id);
const hasEnded = (job) => !["Pending", "Running"].includes(job.state);

function row(job, chosen) {
  return h(
    job.id === chosen ? "tr.pick.chosen" : "tr.pick",
    { onclick: () => getSelection().isCollapsed && (location.hash = `jobs/${job.id}`) },
    h("td", null, link(job.id)),
    h("td.whole", null, job.app, job.name && h("span.muted.sample", { title: job.name }, job.name), job.sample && h("span.muted.sample", { title: job.sample }, job.sample)),
    h("td", null, stateBadge(job)),
    h("td.whole.wide", null, job.cluster),
    h("td.muted.clipped.wide", { title: job.reason }, job.reason),
    h("td.number.muted", { title: moment(job.submitted_at) }, age(job.submitted_at)),
  );
}

// Clusters that say the same are told together, so that 200 of them make a few lines.
function verdicts(all) {
  const alike = new Map();
  for (const verdict of all) {
    const key = JSON.stringify(verdict).replaceAll(verdict.cluster, "that cluster");
    if (!alike.has(key)) alike.set(key, { verdict: JSON.parse(key), names: [] });
    alike.get(key).names.push(verdict.cluster);
  }
  const told = ({ verdict, names }) => {
    const values = Object.entries(verdict.values).map(([name, value]) => `${name} is ${value}`);
    const more = names.length > 3 ? ` and ${number(names.length - 3)} more` : "";
    return h(
      "li",
      null,
      h("b", { title: names.join(", ") }, names.slice(0, 3).join(", "), more),
      h("div", null, verdict.reason),
      facts([
        ["Size", verdict.size],
        ["Clause", verdict.clause && h("code", null, verdict.clause)],
        ["Applies if", verdict.when && h("code", null, verdict.when)],
        ["Values", values.join("; ")],
        ["Message", verdict.message],
        ["Try", verdict.change],
        ["Estimate", verdict.estimate],
      ]),
    );
  };
  return h("ul.items.verdicts", null, [...alike.values()].map(told));
}

// A page can save only what it holds in memory.
async function save(name, job) {
  const size = Number((await call(name, { method: "HEAD" })).headers.get("Content-Length"));
  if (size > MAX_SAVED_BYTES) throw new Error(`That is too large for a page; run: lidc fetch ${job.id}`);
  const href = URL.createObjectURL(await (await call(name, { signal: null })).blob());
  h("a", { href, download: decodeURIComponent(name.split("/").pop()) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function story({ job, history, clusters }, act) {
  const output = (name) => h("button.file", { onclick: () => act(() => save(name, job)) }, decodeURIComponent(name.slice(job.result.length + 1)));
  const cancel = () => confirm(`Cancel job ${job.id}?`) && act(() => call(`/ndn/k8s/status/${job.id}/cancel`, { method: "POST" }));
  // Names may be another org's word, and the token goes with the request.
  const outputs = job.outputs.filter((name) => job.result && name.startsWith("/ndn/k8s/data/"));
  return [
    h("div.line", null, h("span", null, stateBadge(job), " ", h("b", null, job.app)), !hasEnded(job) && h("button.danger", { onclick: cancel }, "Cancel job")),
    facts([
      ["Reason", job.reason],
      ["Cluster", job.cluster],
      ["Exit code", job.exit_code],
      ["Attempts", job.attempts > 1 && job.attempts],
      ["Expected", [job.expected_at && moment(job.expected_at), job.estimate].filter(Boolean).join(", ")],
      ["Hint", job.advice],
      ["Sample", job.sample],
      ["Batch", job.batch && link(job.batch)],
      ["Parts", job.parts.length > 0 && h("span.chips", null, job.parts.map(link))],
      ["Outputs", outputs.length > 0 && h("span.chips", null, outputs.slice(0, 50).map(output), outputs.length > 50 && "…")],
    ]),
    clusters.length > 0 && [h("h3", null, "Why it waits"), verdicts(clusters)],
    history.length > 0 && [
      h("h3", null, "History"),
      h("ol.history", null, history.map((note) => h("li", null, h("time.muted", null, moment(note.at)), h("div", null, note.text)))),
    ],
  ];
}

const orRefusal = (asking) =>
  asking.catch((error) => {
    if (error instanceof Refused && error.status !== 401) return { refusal: error.message };
    throw error;
  });

export function jobs(me, refresh) {
  const [filters, list, told, failure, log] = [h("div.filters"), h("div"), h("div"), h("div.caution", { role: "alert" }), h("pre.log")];
  const [title, logPart] = [h("span.id"), h("div", null, h("h3", null, "Log"), log)];
  const close = h("a.close", { href: "#jobs", "aria-label": "Close" }, "×");
  const panel = h("div.detail", { hidden: true }, card(title, close, h("div.body", null, failure, told, logPart)));
  const open = ({ target }) => JOB_ID.test(target.value.trim()) && (location.hash = `jobs/${target.value.trim()}`);
  const search = h("input", { type: "search", placeholder: "Paste a job's id", "aria-label": "Open a job", oninput: open });
  let state = "";
  // The `before` of each page that was turned to.
  let pages = [];
  let ended;

  async function act(action) {
    failure.textContent = "";
    await action().catch((error) => (failure.textContent = error.message));
    refresh();
  }

  async function one(id) {
    if (ended?.id === id) return ended;
    if (!JOB_ID.test(id)) return { why: { refusal: "That is not a job's id." } };
    const why = await orRefusal(get(`/ndn/k8s/status/${id}/why`));
    const asking = () => call(`/ndn/k8s/status/${id}/logs?tail=${LOG_BYTES}`).then(async (response) => ({ text: await response.text() }));
    const found = { id, why, log: why.job?.attempts || why.job?.cached ? await orRefusal(asking()) : null };
    // A cancelled job's log comes after its end.
    if (["Completed", "Failed"].includes(why.job?.state) && !why.job.provisional && !found.log?.refusal) ended = found;
    return found;
  }

  function drawList(page, id) {
    const all = Object.values(page.counts).reduce((sum, n) => sum + n, 0);
    const option = (value, label, n) => [value, label, h("span.muted", null, ` ${number(n)}`)];
    const turn = (label, to) => h("button", { disabled: !to, onclick: () => ((pages = to), refresh()) }, label);
    const first = pages.length * PAGE;
    paint(filters, [page.counts, state], () =>
      choices([option("", "All", all), ...Object.entries(page.counts).map(([key, n]) => option(key, key, n))], state, (key) => {
        [state, pages] = [key, []];
        refresh();
      }),
    );
    paint(list, [page, id, pages, page.jobs.map((job) => age(job.submitted_at))], () => [
      page.jobs.length
        ? table(["Job", "App", "State", h("span.wide", null, "Cluster"), h("span.wide", null, "Reason"), ">Age"], page.jobs.map((job) => row(job, id)))
        : empty(all ? "No job of yours is in that state." : ["You have no jobs yet. ", h("code", null, "lidc apps"), " lists what you can run."]),
      (page.next !== null || pages.length > 0) &&
        h(
          "div.foot.line",
          null,
          `${number(first + 1)} to ${number(first + page.jobs.length)} of ${number(state ? page.counts[state] : all)}`,
          h("span.chips", null, turn("Newer", pages.length > 0 && pages.slice(0, -1)), turn("Older", page.next !== null && [...pages, page.next])),
        ),
    ]);
  }

  function drawOne(id, found) {
    if (title.textContent !== id) failure.textContent = "";
    title.textContent = id;
    paint(told, found.why, () => (found.why.refusal ? empty(found.why.refusal) : story(found.why, act)));
    const atEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    logPart.hidden = !found.log;
    paint(log, [id, found.log], () => found.log?.text?.replace(/\r\n?/g, "\n") || h("span.muted", null, found.log?.refusal ?? "The program has printed nothing."));
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  async function load(id) {
    const query = new URLSearchParams({ limit: PAGE, ...(state && { state }), ...(pages.length && { before: pages.at(-1) }) });
    const [page, found] = await Promise.all([get(`/v1/jobs?${query}`), id && one(id)]);
    return () => {
      panel.hidden = !id;
      drawList(page, id);
      if (id) drawOne(id, found);
    };
  }

  return { element: h("div.jobs", null, card("Your jobs", search, filters, list), panel), load };
}
