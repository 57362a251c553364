// A job's outputs, or the files that it left, as buttons that save them.

import { call, download, get, orRefusal } from "./api.js";
import { h } from "./dom.js";
import { number, sentence } from "./format.js";

const FIRST = 50;
const MORE = 1000;
// A status names at most this many outputs.
const MAX_NAMED = 1000;
// A page can save only what it holds in memory.
const MAX_SAVED_BYTES = 256 * 2 ** 20;

// Names may be another org's word, and the token goes with the request.
const isInLake = (path) => new URL(path, location.origin).href.startsWith(`${location.origin}/ndn/k8s/data/`);

async function save(path, job) {
  const size = await call(path, (response) => Number(response.headers.get("Content-Length")), { method: "HEAD" });
  if (size > MAX_SAVED_BYTES) throw new Error(`That is too large for a page; run \`lidc fetch ${job.id}${job.result ? "" : " --partial"}\``);
  await download(path, decodeURIComponent(path.split("/").pop()));
}

export function jobFiles(page) {
  let listed, opened;

  // Gives { folder, paths } or { refusal }, or null for a job with no files.
  async function load(job) {
    const folder = job.result ?? job.partial;
    if (!folder || !isInLake(folder)) return null;
    if (job.result && job.outputs.length < MAX_NAMED) return { folder, paths: job.outputs.filter(isInLake) };
    if (listed?.folder === folder) return listed;
    const found = await orRefusal(get(folder));
    if (found.refusal) return found;
    const paths = found.files.map(({ path }) => `${folder}/${path.split("/").map(encodeURIComponent).join("/")}`);
    return (listed = { folder, paths: paths.filter(isInLake) });
  }

  function draw({ folder, paths, refusal }, job) {
    if (refusal) return h("span.caution", null, sentence(refusal));
    const most = opened?.folder === folder ? opened.most : FIRST;
    const left = paths.length - most;
    const file = (path) => h("button.file", { onClick: () => page.act(null, () => save(path, job)) }, decodeURIComponent(path.slice(folder.length + 1)));
    const onClick = () => {
      opened = { folder, most: most + MORE };
      page.redraw();
    };
    const label = left > MORE ? `Show ${number(MORE)} more of ${number(paths.length)}` : `Show all ${number(paths.length)}`;
    return paths.length > 0 && h("span.chips", null, paths.slice(0, most).map(file), left > 0 && h("button.more", { onClick }, label));
  }

  return { load, draw };
}
