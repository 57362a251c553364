// Hours by org over time.

import { get } from "./api.js";
import { card, choices, empty, h, paint, svg, table } from "./dom.js";
import { number, rough } from "./format.js";

const SPANS = { "1 hour": ["minute", 60], "48 hours": ["hour", 48], "30 days": ["day", 30], "1 year": ["day", 365] };
const AMOUNTS = { cpu_hours: "CPU-hours", memory_gib_hours: "GiB-hours", gpu_hours: "GPU-hours", jobs: "Jobs" };
// Orgs beyond these share a colour.
const COLOURS = 7;
const [WIDTH, HEIGHT, LEFT, BOTTOM, TOP] = [640, 250, 56, 26, 14];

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

function chart(periods, { since, step_s }, steps, amount, orgs) {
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
  const width = (WIDTH - LEFT - 16) / steps;
  const bars = stacks.map((stack, n) => {
    let below = 0;
    const when = label(since + n * step_s, step_s);
    const pieces = stack.map((value, colour) => {
      below += value;
      const place = { x: LEFT + n * width, y: y(below), width: width * (steps > 100 ? 1 : 0.78), height: y(0) - y(value) };
      const told = `${when}, ${colour < COLOURS ? orgs[colour] : "others"}: ${rough(value)} ${AMOUNTS[amount]}`;
      return value > 0 && svg(`rect.series${colour}`, place, svg("title", null, told));
    });
    const named = n % Math.ceil(steps / 6) === 0;
    return [pieces, named && svg("text", { x: LEFT + (n + 0.4) * width, y: HEIGHT - 8, "text-anchor": "middle" }, when)];
  });
  const grid = Array.from({ length: ticks + 1 }, (_, n) => [
    svg("line", { x1: LEFT, x2: WIDTH - 16, y1: y(n * tick), y2: y(n * tick) }),
    svg("text", { x: LEFT - 8, y: y(n * tick) + 4, "text-anchor": "end" }, rough(n * tick)),
  ]);
  return svg("svg.chart", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${AMOUNTS[amount]} over time` }, grid, bars);
}

function side(title, note, direction, seen, steps, amount) {
  const periods = seen.periods.filter((period) => period.direction === direction);
  const largest = (list) => sums(list).sort((a, b) => b[amount] - a[amount]);
  // An org has one colour on both sides.
  const orgs = largest(seen.periods).map((sum) => sum.org);
  const row = (sum) =>
    h(
      "tr",
      null,
      h("td.whole", null, h(`i.key.series${Math.min(orgs.indexOf(sum.org), COLOURS)}`), sum.org),
      Object.keys(AMOUNTS).map((key) => h("td.number", null, key === "jobs" ? number(sum[key]) : rough(sum[key]))),
    );
  const headings = ["Org", ...Object.values(AMOUNTS).map((text) => `>${text}`)];
  const content = () => [chart(periods, seen, steps, amount, orgs), h("div.totals", null, table(headings, largest(periods).map(row)))];
  return card(title, h("span.muted", null, note), periods.length ? content() : empty("No attempt has ended in this time."));
}

export function usage(me, refresh) {
  const [controls, charts] = [h("div.line.controls"), h(me.admin ? "div.halves" : "div.single")];
  let span = "48 hours";
  let amount = "cpu_hours";

  async function load() {
    const [step, steps] = SPANS[span];
    const seen = await get(`/v1/usage?step=${step}&count=${steps}`);
    return () => {
      paint(controls, [span, amount], () => [
        choices(Object.entries(AMOUNTS), amount, (key) => ((amount = key), refresh())),
        choices(Object.keys(SPANS).map((key) => [key, key]), span, (key) => ((span = key), refresh())),
      ]);
      paint(charts, [seen, amount], () => [
        me.admin && side("Given", "by this cluster, to each org's jobs", "given", seen, steps, amount),
        side("Received", `by ${me.admin ? "our users'" : "your"} jobs, from each org`, "received", seen, steps, amount),
      ]);
    };
  }

  const note = h("p.muted", null, "An attempt counts when it ends, by what it reserved.");
  return { element: h("div.stack", null, controls, charts, note), load, everyMs: 15_000 };
}
