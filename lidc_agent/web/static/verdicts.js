// What each cluster says to a waiting job, in the words of `lidc why`.

import { facts, h } from "./dom.js";
import { count, grouped, some } from "./format.js";

const SPELT_OUT = 3;

function particulars(verdict) {
  return [
    ["Values", Object.entries(verdict.values).map(([name, value]) => `${name} is ${value}`).join("; ")],
    ["Try", verdict.change],
    ["Estimate", verdict.estimate],
  ];
}

// Clusters that refuse by the same clause are told together, so that 200 of them make a few lines.
function together([key, alike]) {
  const [first] = alike;
  const names = alike.map((verdict) => verdict.cluster);
  const differ = new Set(alike.map((verdict) => JSON.stringify(particulars(verdict)))).size > 1;
  const each = differ && alike.map((verdict) => h("div.particulars", { key: verdict.cluster }, h("span", null, verdict.cluster), facts(particulars(verdict))));
  return h(
    "li",
    { key },
    h("b", { title: names.join(", ") }, some(names)),
    h("div", null, first.reason),
    facts([
      ["Size", first.size],
      ["Clause", first.clause && h("code", null, first.clause)],
      ["Applies if", first.when && h("code", null, first.when)],
      ["Message", first.message],
      ...(differ ? [] : particulars(first)),
    ]),
    each && (alike.length > SPELT_OUT ? h("details", null, h("summary", null, `For each of the ${count(alike.length, "cluster")}`), each) : each),
  );
}

export function verdicts(all) {
  const alike = grouped(all, ({ reason, size, clause, when, message }) => JSON.stringify([reason, size, clause, when, message]));
  return h("ul.items.verdicts", null, ...[...alike].map(together));
}
