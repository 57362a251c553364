// The end of one attempt's log.

import { call, download } from "./api.js";
import { choices, h } from "./dom.js";
import { sentence } from "./format.js";

const MAX_BYTES = 65536;
const MAX_LINES = 2000;
// A terminal's escape sequences: those for colours and the cursor, those for titles and links, and the short ones.
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;

const address = (id, attempt) => `/ndn/k8s/status/${id}/logs?attempt=${attempt}`;

// One byte more than is shown tells whether the log goes back further.
async function read(id, attempt) {
  const content = await call(`${address(id, attempt)}&tail=${MAX_BYTES + 1}`, (response) => response.arrayBuffer());
  const text = new TextDecoder().decode(content).replace(ESCAPES, "").replace(/\r\n?/g, "\n");
  const lines = text.match(/[^\n]*\n|[^\n]+/g) ?? [];
  const isCut = content.byteLength > MAX_BYTES;
  const whole = isCut && lines.length > 1 ? lines.slice(1) : lines;
  return { lines: whole.slice(-MAX_LINES), isCut: isCut || whole.length > MAX_LINES };
}

// Attempts count from 1, and 0 is the latest.
function attemptOf(job, query) {
  const wanted = Number(query.attempt);
  return Number.isInteger(wanted) && wanted > 0 && wanted < job.attempts ? wanted : 0;
}

// A log may be at a runner that is slow to answer. So it is loaded beside the view, which never waits for it.
export function jobLog(page) {
  let wanted, shown, isAtEnd;
  const loading = new Map();

  async function load(job, query) {
    const attempt = attemptOf(job, query);
    const key = (wanted = `${job.id} ${attempt}`);
    // If it is being read already, it is read once more afterwards.
    const isBusy = loading.has(key);
    loading.set(key, true);
    if (isBusy) return;
    while (loading.get(key) && key === wanted) {
      loading.set(key, false);
      const found = await read(job.id, attempt).catch((error) => ({ error: sentence(error.message) }));
      if (key === wanted) shown = { ...(shown?.key === key && shown), error: null, ...found, key };
      page.redraw();
    }
    loading.delete(key);
  }

  function draw(job, query) {
    const attempt = attemptOf(job, query);
    const key = `${job.id} ${attempt}`;
    const { lines, isCut, error } = shown?.key === key ? shown : {};
    const attempts = Array.from({ length: job.attempts }, (_, n) => [n + 1, `Attempt ${n + 1}`]);
    const save = () => page.act(null, () => download(address(job.id, attempt), `${job.id}${attempt ? `-${attempt}` : ""}.log`));
    const toEnd = ({ el }) => void (el.scrollTop = el.scrollHeight);
    const following = {
      onVnodeMounted: toEnd,
      onVnodeBeforeUpdate: (_, { el }) => void (isAtEnd = el.scrollTop + el.clientHeight >= el.scrollHeight - 8),
      onVnodeUpdated: (node) => isAtEnd && toEnd(node),
    };
    return [
      h("h3", null, "Log"),
      job.attempts > 1 && choices(attempts, attempt || job.attempts, (n) => page.setQuery({ attempt: n < job.attempts && n })),
      error && h("p.caution", null, error),
      isCut && h("p.line.cut", null, h("span.muted", null, "This is only the end of the log."), h("button", { onClick: save }, "Save the whole log")),
      // Each line is a text node of its own, so a selection stays while the log grows.
      lines?.length > 0 && h("pre.log", { key, tabindex: 0, ...following }, lines),
      !error && !lines?.length && h("p.muted", null, lines ? "The program has printed nothing." : "Loading…"),
    ];
  }

  return { load, draw };
}
