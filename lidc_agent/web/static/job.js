// One job in full, beside the list that it was opened from.

import { get, orRefusal, post } from "./api.js";
import { badge, empty, facts, h } from "./dom.js";
import { jobFiles } from "./files.js";
import { bytes, duration, moment, sentence, size } from "./format.js";
import { jobLog } from "./log.js";
import { href } from "./route.js";
import { verdicts } from "./verdicts.js";

export const JOB_ID = /^[a-z2-7]{6}-[a-z2-7]{16}$/;
const KINDS = { Pending: "full", Running: "busy", Completed: "idle", Failed: "down", Cancelled: "left" };

export const stateBadge = (job) => badge(KINDS[job.state], job.state + (job.provisional ? " (provisional)" : ""));
export const isUnfinished = (job) => ["Pending", "Running"].includes(job.state);
export const isRetriable = (job) => ["Failed", "Cancelled"].includes(job.state) && !job.retried_as;
export const jobLink = (id) => h("a.id", { href: href("jobs", id) }, id);
const hasLog = (job) => job.attempts > 0 || job.cached;

// Makes a table's row open a job. The row has a link too, for the keyboard.
export function opening(id, address, chosen) {
  const onClick = ({ target }) => !target.closest("a") && getSelection().isCollapsed && (location.hash = address);
  return { key: id, "data-job": id, "aria-current": id === chosen ? "true" : null, onClick };
}

function pairs(values) {
  const line = ([key, value]) => h("div", null, h("code", null, `${key}=${[value].flat().join(" ")}`));
  return Object.keys(values).length > 0 && Object.entries(values).map(line);
}

function measuredUse({ peak_memory_bytes, cpu_seconds }) {
  const parts = [peak_memory_bytes !== null && `${bytes(peak_memory_bytes)} of memory at its peak`, cpu_seconds !== null && `${duration(cpu_seconds)} of CPU time`];
  return parts.filter(Boolean).join(", ");
}

export function jobPanel(page) {
  const [log, files] = [jobLog(page), jobFiles(page)];

  async function load(id, query) {
    if (!JOB_ID.test(id)) return { id, refusal: "That is not a job's id." };
    const why = await orRefusal(get(`/ndn/k8s/status/${id}/why`));
    if (why.job && hasLog(why.job)) log.load(why.job, query);
    return { id, ...why, outputs: why.job && (await files.load(why.job)) };
  }

  function cancel({ id }) {
    const question = { title: `Cancel job ${id}?`, text: "If it is running, it is stopped.", action: "Cancel the job" };
    page.act(question, async () => `The job is ${(await post(`/ndn/k8s/status/${id}/cancel`)).state}.`);
  }

  function retry({ id }) {
    page.act({ title: `Retry job ${id}?`, text: "It is submitted again, as a new job.", action: "Retry the job" }, async () => {
      const { jobs, errors } = await post("/v1/jobs/retry", { ids: [id] });
      if (!jobs.length) throw new Error(Object.values(errors)[0]);
      return `It was submitted again as ${jobs[0].id}.`;
    });
  }

  function story({ job, history, clusters, outputs }, query) {
    const params = Object.fromEntries(Object.entries(job.params).filter(([key]) => !(key in job.inputs || (job.command && key === "arg"))));
    const note = ({ at, text }) => h("li", null, h("time.muted", null, moment(at)), h("div", null, text));
    return [
      h(
        "div.line.summary",
        null,
        h("span", null, stateBadge(job), " ", h("b", null, job.app)),
        isUnfinished(job) && h("button.danger", { onClick: () => cancel(job) }, "Cancel job"),
        isRetriable(job) && h("button", { onClick: () => retry(job) }, "Retry job"),
      ),
      facts([
        ["Name", job.name],
        ["Sample", job.sample],
        ["Batch", job.batch && h("a.id", { href: href("batch", job.batch) }, job.batch)],
        ["Reason", job.reason],
        ["Cluster", job.cluster],
        ["Exit code", job.exit_code],
        ["Attempts", job.attempts > 1 && job.attempts],
        ["Expected", [job.expected_at && moment(job.expected_at), job.estimate].filter(Boolean).join(", ")],
        ["Hint", job.advice],
        ["Command", job.command && h("code", null, job.command)],
        ["Parameters", pairs(params)],
        ["Inputs", pairs(job.inputs)],
        ["Labels", pairs(job.labels)],
        [job.cluster ? "Reserved" : "Asks for", job.cpu !== null && size(job) + (job.runtime_s ? `, for up to ${duration(job.runtime_s)}` : "")],
        ["Used", measuredUse(job)],
        ["Ran for", job.started_at && job.ended_at && duration(Math.max(0, job.ended_at - job.started_at))],
        ["Retry of", job.retry_of && jobLink(job.retry_of)],
        ["Retried as", job.retried_as && jobLink(job.retried_as)],
        ["Parts", job.parts.length > 0 && h("span.chips", null, job.parts.map(jobLink))],
        [job.result ? "Outputs" : "Files left", outputs && files.draw(outputs, job)],
        ["Note", job.partial_note],
      ]),
      clusters.length > 0 && [h("h3", null, "Why it waits"), verdicts(clusters)],
      hasLog(job) && log.draw(job, query),
      history.length > 0 && [h("h3", null, "History"), h("ol.history", null, history.map(note))],
    ];
  }

  // `back` is the address of the list alone.
  function draw(id, loaded, query, back) {
    const content = loaded?.id !== id ? empty("Loading…") : loaded.refusal ? empty(sentence(loaded.refusal)) : story(loaded, query);
    const props = {
      key: id,
      tabindex: -1,
      "aria-label": `Job ${id}`,
      onKeydown: ({ key }) => key === "Escape" && (location.hash = back),
      // On a narrow screen it takes the list's place. Either way, the keyboard moves to it and back.
      onVnodeMounted: ({ el }) => {
        el.focus({ preventScroll: true });
        if (getComputedStyle(el).position === "static") scrollTo(0, 0);
      },
      onVnodeUnmounted: () => document.querySelector(".detail") || document.querySelector(`[data-job="${CSS.escape(id)}"] a`)?.focus(),
    };
    const head = h("div.head", null, h("h2.id", null, id), h("a.close", { href: back, "aria-label": "Close" }, "×"));
    return h("section.card.detail", props, head, h("div.body", null, content));
  }

  return { load, draw };
}
