// A batch and its samples, the failed ones first.

import { get, orRefusal, post } from "./api.js";
import { badge, card, empty, facts, h, pager, searchBox, table } from "./dom.js";
import { count, moment, number, sentence } from "./format.js";
import { JOB_ID, isRetriable, isUnfinished, jobPanel, opening, stateBadge } from "./job.js";
import { href } from "./route.js";

const PAGE = 100;
// The most that one request may name.
const MAX_IDS = 1000;
// A sample that has not been submitted has no state.
const ORDER = ["Failed", "Cancelled", "Running", "Pending", undefined, "Completed"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

function columns(address) {
  return [
    { title: "Sample", kind: "first.name", cell: ({ name, job }) => (job ? h("a", { href: address(job.id) }, name) : name) },
    { title: "State", kind: "state", cell: ({ job }) => (job ? stateBadge(job) : badge("left", "Not submitted")) },
    { title: "Cluster", kind: "whole.wide", cell: ({ job }) => job?.cluster },
    { title: "Reason", kind: "muted.reason", cell: ({ job }) => job?.state !== "Completed" && job?.reason },
  ];
}

export function batch(page) {
  const panel = jobPanel(page);

  async function load({ id, query }) {
    const asking = JOB_ID.test(id) ? orRefusal(get(`/v1/batches/${id}`)) : { refusal: "That is not a batch's id." };
    const [found, opened] = await Promise.all([asking, query.job && panel.load(query.job, query)]);
    const samples = Object.entries(found.samples ?? {}).map(([name, job]) => ({ name, job }));
    samples.sort((a, b) => ORDER.indexOf(a.job?.state) - ORDER.indexOf(b.job?.state) || byName(a.name, b.name));
    return { id, ...found, samples, opened };
  }

  // The jobs are named, since more samples may fail while the question is open.
  function retry(ids) {
    const jobs = ids.length;
    const text = "Each sample that has failed or was cancelled is submitted again. The others stay as they are.";
    page.act({ title: `Retry ${count(jobs, "job")}?`, text, action: `Retry ${count(jobs, "job")}` }, async () => {
      const done = { jobs: [], errors: {} };
      for (let at = 0; at < jobs; at += MAX_IDS) {
        const some = await post("/v1/jobs/retry", { ids: ids.slice(at, at + MAX_IDS) });
        done.jobs.push(...some.jobs);
        Object.assign(done.errors, some.errors);
      }
      const told = `Retried ${count(done.jobs.length, "job")}`;
      if (done.jobs.length >= jobs) return `${told}.`;
      throw new Error(`${told} of ${number(jobs)}. ${sentence(Object.values(done.errors)[0] ?? "Retry one of the others by itself to learn why it was left")}`);
    });
  }

  function cancel(id, jobs) {
    const text = "Samples that wait or run are stopped, unless a later batch shares them. Completed ones keep their results.";
    const action = jobs ? `Cancel ${count(jobs, "job")}` : "Cancel the batch";
    page.act({ title: `${action}?`, text, action }, async () => {
      const { state, reason } = await post(`/ndn/k8s/status/${id}/cancel`);
      return `The batch is ${state}. ${sentence(reason)}`;
    });
  }

  function summary(whole, samples) {
    const idsOf = (test) => samples.filter(({ job }) => job && test(job)).map(({ job }) => job.id);
    const [retriable, unfinished] = [idsOf(isRetriable), idsOf(isUnfinished).length];
    return h(
      "div.body",
      null,
      h(
        "div.line.summary",
        null,
        h("span", null, stateBadge(whole), " ", h("b", null, whole.app)),
        h(
          "span.chips",
          null,
          retriable.length > 0 && h("button", { onClick: () => retry(retriable) }, `Retry ${count(retriable.length, "job")}`),
          isUnfinished(whole) &&
            h("button.danger", { onClick: () => cancel(whole.id, unfinished) }, unfinished ? `Cancel ${count(unfinished, "job")}` : "Cancel batch"),
        ),
      ),
      facts([["Name", whole.name], ["Samples", whole.reason], ["Submitted", moment(whole.submitted_at)]]),
    );
  }

  function draw(loaded, { id, query }) {
    if (loaded.id !== id) return empty("Loading…");
    if (loaded.refusal) return card("Batch", null, empty(sentence(loaded.refusal)));
    const text = (query.search ?? "").trim().toLowerCase();
    const found = loaded.samples.filter(({ name }) => name.toLowerCase().includes(text));
    const at = Math.max(0, Math.min(parseInt(query.page) || 0, Math.ceil(found.length / PAGE) - 1));
    const shown = found.slice(at * PAGE, (at + 1) * PAGE);
    const address = (job) => href("batch", id, { ...query, job, attempt: "" });
    const setQuery = (changes) => page.setQuery(changes, { reload: false });
    const row = ({ name, job }) => ({ ...(job && opening(job.id, address(job.id), query.job)), key: name });
    const listing = card(
      ["Batch ", h("span.id", null, id)],
      searchBox("Find a sample", query.search ?? "", (search) => setQuery({ search, page: 0 })),
      summary(loaded.batch, loaded.samples),
      shown.length ? table("picks", columns(address), shown, row) : empty("No sample has that in its name."),
      shown.length > 0 &&
        pager(
          `${number(at * PAGE + 1)} to ${number(at * PAGE + shown.length)} of ${number(found.length)}`,
          ["Previous", at > 0 && (() => setQuery({ page: at - 1 }))],
          ["Next", (at + 1) * PAGE < found.length && (() => setQuery({ page: at + 1 }))],
        ),
    );
    return h(query.job ? "div.jobs.opened" : "div.jobs", null, listing, query.job && panel.draw(query.job, loaded.opened, query, address("")));
  }

  // Running a batch's command again can change it with no change to any job.
  const everyMs = (loaded) => (loaded.batch && isUnfinished(loaded.batch) ? 2000 : 10_000);

  return { load, draw, everyMs };
}
