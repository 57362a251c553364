// Hours by org over time.

import { get } from "./api.js";
import { card, choices, empty, h, measured, table } from "./dom.js";
import { number, rough } from "./format.js";

const SPANS = { "1 hour": ["minute", 60], "48 hours": ["hour", 48], "30 days": ["day", 30], "1 year": ["day", 365] };
const AMOUNTS = { cpu_hours: "CPU-hours", memory_gib_hours: "GiB-hours", gpu_hours: "GPU-hours", jobs: "Jobs" };
const EVERY_MS = 15_000;
// Orgs beyond these share a colour.
const COLOURS = 7;
const [HEIGHT, LEFT, BOTTOM, TOP] = [250, 64, 26, 14];

const hours = (n) => (n > 0 && n < 0.001 ? "< 0.001" : rough(n));

function sums(periods) {
  const byOrg = new Map();
  for (const period of periods) {
    const sum = byOrg.get(period.org) ?? { org: period.org };
    for (const key of Object.keys(AMOUNTS)) sum[key] = (sum[key] ?? 0) + period[key];
    byOrg.set(period.org, sum);
  }
  return [...byOrg.values()];
}

function label(at, step_s) {
  const options = {
    60: { timeStyle: "short" },
    3600: { weekday: "short", hour: "numeric" },
    86400: { month: "short", day: "numeric", timeZone: "UTC" },
  };
  return new Date(at * 1000).toLocaleString([], options[step_s]);
}

function chart(periods, { since, step_s }, steps, amount, orgs, whole) {
  const stacks = Array.from({ length: steps }, () => Array(COLOURS + 1).fill(0));
  for (const period of periods) {
    const stack = stacks[Math.round((period.start - since) / step_s)];
    if (stack) stack[Math.min(orgs.indexOf(period.org), COLOURS)] += period[amount];
  }
  const most = Math.max(...stacks.map((stack) => stack.reduce((a, b) => a + b))) || 1;
  const power = 10 ** Math.floor(Math.log10(most / 4));
  const tick = Math.max([1, 2, 5, 10].find((n) => n * power * 4 >= most) * power, amount === "jobs" ? 1 : 0);
  const ticks = Math.ceil(most / tick);
  const y = (value) => HEIGHT - BOTTOM - (value / (tick * ticks)) * (HEIGHT - BOTTOM - TOP);
  const width = (whole - LEFT - 16) / steps;
  const bars = stacks.map((stack, n) => {
    let below = 0;
    const when = label(since + n * step_s, step_s);
    const pieces = stack.map((value, colour) => {
      below += value;
      const place = { x: LEFT + n * width, y: y(below), width: width * (steps > 100 ? 1 : 0.78), height: y(0) - y(value) };
      const told = `${when}, ${colour < COLOURS ? orgs[colour] : "others"}: ${rough(value)} ${AMOUNTS[amount]}`;
      return value > 0 && h(`rect.series${colour}`, place, h("title", null, told));
    });
    const named = n % Math.ceil(steps / (whole < 500 ? 3 : 6)) === 0;
    return [pieces, named && h("text", { x: LEFT + (n + 0.4) * width, y: HEIGHT - 8, "text-anchor": "middle" }, when)];
  });
  const grid = Array.from({ length: ticks + 1 }, (_, n) => [
    h("line", { x1: LEFT, x2: whole - 16, y1: y(n * tick), y2: y(n * tick) }),
    h("text", { x: LEFT - 8, y: y(n * tick) + 4, "text-anchor": "end" }, rough(n * tick)),
  ]);
  return h("svg.chart", { viewBox: `0 0 ${whole} ${HEIGHT}`, role: "img", "aria-label": `${AMOUNTS[amount]} over time` }, grid, bars);
}

function side(title, note, direction, { seen, steps }, amount, box) {
  const periods = seen.periods.filter((period) => period.direction === direction);
  const largest = (list) => sums(list).sort((a, b) => b[amount] - a[amount]);
  // An org has one colour on both sides.
  const orgs = largest(seen.periods).map((sum) => sum.org);
  const columns = [
    { title: "Org", kind: "whole", cell: ({ org }) => [h(`i.key.series${Math.min(orgs.indexOf(org), COLOURS)}`), org] },
    ...Object.entries(AMOUNTS).map(([key, title]) => ({ title, kind: "number", cell: (sum) => (key === "jobs" ? number : hours)(sum[key]) })),
  ];
  const content = () => [
    box((width) => chart(periods, seen, steps, amount, orgs, width)),
    h("div.totals", null, table("sums", columns, largest(periods), ({ org }) => ({ key: org }))),
  ];
  return card(title, h("span.muted", null, note), periods.length ? content() : empty("No attempt has ended in this time."));
}

const spanOf = (query) => (Object.hasOwn(SPANS, query.span) ? query.span : "48 hours");

export function usage(page) {
  const { admin } = page.me;
  const [given, received] = [measured(page.redraw), measured(page.redraw)];
  let last;

  // Summing is slow for the agent, so news of a job does not bring the next load forward.
  async function load({ query }) {
    const span = spanOf(query);
    if (last?.span === span && performance.now() - last.at < EVERY_MS / 2) return last;
    const [step, steps] = SPANS[span];
    return (last = { span, steps, seen: await get(`/v1/usage?step=${step}&count=${steps}`), at: performance.now() });
  }

  function draw(loaded, { query }) {
    const amount = Object.hasOwn(AMOUNTS, query.amount) ? query.amount : "cpu_hours";
    return h(
      "div.stack",
      null,
      h(
        "div.line.controls",
        null,
        choices(Object.entries(AMOUNTS), amount, (key) => page.setQuery({ amount: key }, { reload: false })),
        choices(Object.keys(SPANS).map((key) => [key, key]), spanOf(query), (span) => page.setQuery({ span })),
      ),
      h(
        admin ? "div.halves" : "div.single",
        null,
        admin && side("Given", "by this cluster, to each org's jobs", "given", loaded, amount, given),
        side("Received", `by ${admin ? "our users'" : "your"} jobs, from each org`, "received", loaded, amount, received),
      ),
      h("p.muted", null, "An attempt counts when it ends, by what it reserved. A job with several attempts at one org counts once, with the last."),
    );
  }

  return { load, draw, everyMs: () => EVERY_MS };
}
