// Calls to the agent. The token lives in this tab alone: a cookie would be sent to every port of the machine.

const TIMEOUT_MS = 20_000;
// For an answer with no message of its own, such as one to HEAD or one from a proxy.
const BY_STATUS = { 403: "You may not do that.", 404: "The agent no longer has that.", 429: "The agent is busy. Try again." };

// The agent said no.
export class Refused extends Error {
  constructor(status, cause) {
    super(cause);
    this.status = status;
  }
}

// No answer came, or only part of one.
export class Unanswered extends Error {}

// `read` takes the response. With a `timeoutMs` of 0, it may take any time.
export async function call(path, read, { timeoutMs = TIMEOUT_MS, ...options } = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  let response;
  try {
    response = await fetch(path, { headers, signal: timeoutMs ? AbortSignal.timeout(timeoutMs) : null, ...options });
    if (response.ok) return await read(response);
  } catch {
    throw new Unanswered(response ? "The agent's answer broke off." : "The agent is not answering.");
  }
  const told = await response.json().catch(() => ({}));
  const fallback = BY_STATUS[response.status] ?? `The agent could not answer (HTTP status ${response.status}).`;
  throw new Refused(response.status, told.error ?? fallback);
}

export const get = (path, options) => call(path, (response) => response.json(), options);

// Retrying or cancelling a large batch can take minutes.
export const post = (path, body = {}) => get(path, { method: "POST", body: JSON.stringify(body), timeoutMs: 0 });

// Gives { refusal } in place of throwing, for a part of a page that may be refused by itself.
export function orRefusal(asking) {
  return asking.catch((error) => {
    if (error instanceof Refused && error.status !== 401) return { refusal: error.message };
    throw error;
  });
}

export async function download(path, name) {
  const href = URL.createObjectURL(await call(path, (response) => response.blob(), { timeoutMs: 0 }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Takes the token out of the address that `lidc dashboard` gave.
export async function signIn() {
  const token = location.hash.match(/^#sign-in=(\w+)$/)?.[1];
  if (!token) return;
  history.replaceState(null, "", "#overview");
  try {
    sessionStorage.setItem("token", (await post("/dashboard/sign-in", { token })).token);
  } catch (error) {
    if (!sessionStorage.getItem("token")) throw error;
  }
}

// The token is forgotten here even if the agent cannot be told to withdraw it.
export function signOut() {
  const withdrawing = call("/dashboard/sign-out", () => null, { method: "POST", timeoutMs: 4000 });
  sessionStorage.removeItem("token");
  return withdrawing;
}
