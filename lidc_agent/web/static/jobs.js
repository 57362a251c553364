// The user's jobs, a page at a time.

import { get } from "./api.js";
import { card, choices, empty, h, pager, searchBox, table } from "./dom.js";
import { age, moment, number } from "./format.js";
import { JOB_ID, isUnfinished, jobPanel, opening, stateBadge } from "./job.js";
import { cursors, href, queryString } from "./route.js";

const PAGE = 50;
const STATES = ["Pending", "Running", "Completed", "Failed", "Cancelled"];

const stateOf = (query) => (STATES.includes(query.state) ? query.state : "");

function columns(address) {
  const sample = (job) => h("a", { href: href("batch", job.batch), title: "Open its batch" }, job.sample);
  return [
    { title: "Job", kind: "first", cell: (job) => h("a.id", { href: address(job.id) }, job.id) },
    { title: "App", kind: "app", cell: (job) => job.app },
    { title: "Name", kind: "name", cell: (job) => [job.name, job.name && job.sample && " · ", job.sample && sample(job)] },
    { title: "State", kind: "state", cell: stateBadge },
    { title: "Cluster", kind: "whole.wide", cell: (job) => job.cluster },
    { title: "Reason", kind: "muted.clipped.wide", cell: (job) => h("span", { title: job.reason }, job.reason) },
    { title: "Age", kind: "number.muted.age", cell: (job) => h("span", { title: moment(job.submitted_at) }, age(job.submitted_at)) },
  ];
}

export function jobs(page) {
  const panel = jobPanel(page);

  async function load({ id, query }) {
    const filters = { state: stateOf(query), search: query.search?.trim().slice(0, 200) };
    const pages = cursors(query);
    const listing = get(`/v1/jobs?${queryString({ limit: PAGE, ...filters, before: pages.at(-1) })}`);
    const [list, opened] = await Promise.all([listing, id && panel.load(id, query)]);
    // The jobs of this page have all moved on to another state, so the one before is now the last.
    if (!list.jobs.length && pages.length) page.setQuery({ pages: pages.slice(0, -1).join() });
    if (opened?.job?.samples) location.replace(href("batch", id));
    return { list, filters, pages, opened };
  }

  function search(text) {
    if (JOB_ID.test(text.trim())) location.hash = href("jobs", text.trim());
    else page.setQuery({ search: text, pages: "" });
  }

  function none(all, { state, search }) {
    if (!all) return empty("You have no jobs yet. ", h("code", null, "lidc apps"), " lists what you can run.");
    return empty(search ? `No ${state && `${state} `}job of yours has that in its name, sample or id.` : `No job of yours is ${state}.`);
  }

  function draw({ list, filters, pages, opened }, { id, query }) {
    const all = Object.values(list.counts).reduce((sum, n) => sum + n, 0);
    const option = (value, label, n) => [value, label, h("span.muted", null, ` ${number(n)}`)];
    const options = [option("", "All", all), ...STATES.map((state) => option(state, state, list.counts[state]))];
    const address = (jobId) => href("jobs", jobId, { ...query, attempt: "" });
    const turnTo = (to) => () => page.setQuery({ pages: to.join() });
    const range = `${number(list.newer + 1)} to ${number(list.newer + list.jobs.length)} of ${number(list.matching)}`;
    const listing = card(
      "Your jobs",
      searchBox("Find a name, sample or id", query.search ?? "", search),
      h("div.filters", null, choices(options, stateOf(query), (state) => page.setQuery({ state, pages: "" }))),
      list.jobs.length ? table("picks", columns(address), list.jobs, (job) => opening(job.id, address(job.id), id)) : none(all, filters),
      list.jobs.length > 0 &&
        pager(range, ["Newer", list.newer > 0 && turnTo(pages.slice(0, -1))], ["Older", list.next !== null && turnTo([...pages, list.next])]),
    );
    return h(id ? "div.jobs.opened" : "div.jobs", null, listing, id && panel.draw(id, opened, query, address("")));
  }

  // A waiting job's reason and a running one's log change with no news on the feed.
  const everyMs = ({ list, opened }) => ([...list.jobs, opened?.job].some((job) => job && (isUnfinished(job) || job.provisional)) ? 2000 : 15_000);

  return { load, draw, everyMs };
}
