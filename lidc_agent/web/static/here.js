// For the admin: what runs on this cluster for every org, ending it, and pausing.

import { get, post } from "./api.js";
import { badge, card, choices, empty, h, pager, table } from "./dom.js";
import { age, count, moment, size } from "./format.js";
import { isUnfinished, stateBadge } from "./job.js";
import { cursors, queryString } from "./route.js";

const STATES = { Running: "Running", Pending: "Pending", all: "All" };
const NONE = { Running: "No job is running here", Pending: "No job is waiting here", all: "No job has run here" };
const REASON = { label: "Reason", name: "reason", maxlength: 200, autocomplete: "off" };

const stateOf = (query) => (Object.hasOwn(STATES, query.state) ? query.state : "Running");
const owner = (job) => `${job.user}@${job.org}`;
const oneLine = (text) => text.trim().replace(/\s+/g, " ");

export function here(page) {
  async function load({ query }) {
    const [state, pages] = [stateOf(query), cursors(query)];
    const filters = queryString({ state: state !== "all" && state, org: query.org, before: pages.at(-1) });
    const [list, pause, peers] = await Promise.all([get(`/v1/here?${filters}`), get("/v1/pause"), get("/v1/peers")]);
    if (!list.jobs.length && pages.length) page.setQuery({ pages: pages.slice(0, -1).join() });
    const orgs = peers.clusters.filter((peer) => peer.accept).map((peer) => peer.cluster.split("/")[0]);
    return { list, pause, state, pages, org: query.org, orgs: [...orgs, ...list.jobs.map((job) => job.org)] };
  }

  function end(job) {
    const text = `This is a job of ${job.app} by ${owner(job)}, who is told the reason. It will not run here again.`;
    page.act({ title: `End job ${job.id}?`, text, action: "End the job", fields: [{ ...REASON, required: true }] }, async ({ reason }) => {
      const { jobs } = await post("/v1/here/cancel", { ids: [job.id], reason: oneLine(reason) });
      return jobs.length ? `Ended ${count(jobs.length, "job")}.` : "That job had already ended.";
    });
  }

  function pause() {
    const text = "It starts no job until it is resumed. Running jobs go on, and every member sees the reason.";
    const fields = [REASON, { label: "Until, if it is to end by itself", name: "until", type: "datetime-local" }];
    page.act({ title: "Pause this cluster?", text, action: "Pause", fields }, async ({ reason, until }) => {
      await post("/v1/pause", { reason: oneLine(reason), ends_at: until ? new Date(until) / 1000 : null });
    });
  }

  const resume = () => page.act(null, async () => void (await post("/v1/resume")));

  function pausing({ paused, starts_at, ends_at, reason, jobs }) {
    const isSet = starts_at !== null;
    const times = [isSet && !paused && `from ${moment(starts_at)}`, ends_at && `until ${moment(ends_at)}`];
    const mark = paused ? badge("paused", "Paused") : isSet ? badge("paused", "Pause planned") : badge("idle", "Not paused");
    const told = [reason, times.filter(Boolean).join(" "), `${count(jobs, "job")} running or waiting`].filter(Boolean).join(" · ");
    const button = h("button", { onClick: isSet ? resume : pause }, paused ? "Resume" : isSet ? "Call off the pause" : "Pause…");
    return h("section.card.pausing", null, h("div.body.line", null, h("span", null, mark, " ", h("span.muted", null, told)), button));
  }

  const since = (job) => job.started_at ?? job.accepted_at;
  const columns = [
    { title: "Job", kind: "first", cell: (job) => h("span.id", null, job.id) },
    { title: "State", kind: "state", cell: stateBadge },
    { title: "User", cell: owner },
    { title: "App", cell: (job) => job.app },
    { title: "Size", kind: "whole", cell: size },
    { title: "Age", kind: "whole", cell: (job) => since(job) && h("span", { title: moment(since(job)) }, age(since(job))) },
    { title: "Backend id", cell: (job) => job.backend_id },
    { title: "Reason", kind: "muted", cell: (job) => job.reason },
    { title: "", kind: "number", cell: (job) => isUnfinished(job) && h("button.danger", { "aria-label": `End job ${job.id}`, onClick: () => end(job) }, "End…") },
  ];

  function draw({ list, pause, state, pages, org, orgs }, { query }) {
    const option = (name) => h("option", { key: name, value: name, selected: name === (query.org ?? "") }, name || "Every org");
    const onChange = ({ target }) => page.setQuery({ org: target.value, pages: "" });
    const turnTo = (to) => () => page.setQuery({ pages: to.join() });
    const listing = card(
      "Jobs on this cluster",
      h("select", { "aria-label": "Org", onChange }, ...[...new Set(["", query.org ?? "", ...orgs])].sort().map(option)),
      h("div.filters", null, choices(Object.entries(STATES), stateOf(query), (key) => page.setQuery({ state: key, pages: "" }))),
      list.jobs.length ? table("stacks", columns, list.jobs, (job) => ({ key: `${job.id} ${job.attempt}` })) : empty(`${NONE[state]}${org ? ` for ${org}` : ""}.`),
      (pages.length > 0 || list.next !== null) &&
        pager("The newest first", ["Newer", pages.length > 0 && turnTo(pages.slice(0, -1))], ["Older", list.next !== null && turnTo([...pages, list.next])]),
    );
    return h("div.stack", null, pausing(pause), listing);
  }

  return { load, draw, everyMs: () => 2000 };
}
