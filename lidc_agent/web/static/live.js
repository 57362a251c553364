// Keeps a view fresh. One held call hears of changes to jobs, and also shows whether the agent still answers.

import { get } from "./api.js";

// The agent holds the call for HOLD_S at most, so one that takes much longer means that it hangs.
const HOLD_S = 2;
const SILENT_AFTER_MS = 4000;
const RETRY_MS = 1000;
// After a load, the page rests for this long, or for twice as long as the load took.
const REST_MS = 300;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// `load` fetches and draws, and returns after how long to load again even with no news. It is given a function that
// says whether a later load has begun. `heard` gets null for each answer on the feed, or else the error.
export function keepFresh(load, heard) {
  let turn = 0;
  let restUntil = 0;
  let timer, isLoading, hasNews, isStopped;

  function schedule(at) {
    clearTimeout(timer);
    timer = setTimeout(() => document.hidden || refresh(), Math.max(at, restUntil) - performance.now());
  }

  async function refresh() {
    if (isStopped) return;
    const mine = ++turn;
    const began = performance.now();
    clearTimeout(timer);
    [isLoading, hasNews] = [true, false];
    const everyMs = await load(() => mine !== turn);
    if (mine !== turn) return;
    const now = performance.now();
    isLoading = false;
    restUntil = now + Math.min(10_000, Math.max(REST_MS, 2 * (now - began)));
    schedule(hasNews ? now : now + everyMs);
  }

  async function follow() {
    let after = "";
    while (!isStopped) {
      if (document.hidden) {
        await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
        after = "";
        continue;
      }
      const answer = await get(`/v1/changes?after=${after}&wait=${HOLD_S}`, { timeoutMs: SILENT_AFTER_MS }).catch((error) => ({ error }));
      if (isStopped) return;
      heard(answer.error ?? null);
      if (answer.error) {
        after = "";
        await sleep(RETRY_MS);
      } else if (answer.cursor !== after) {
        // After a silence, what is shown must be replaced at once.
        if (!after) restUntil = 0;
        [after, hasNews] = [answer.cursor, true];
        if (!isLoading) schedule(0);
        await sleep(REST_MS);
      }
    }
  }

  function stop() {
    isStopped = true;
    turn++;
    clearTimeout(timer);
  }

  follow();
  return { refresh, stop };
}
