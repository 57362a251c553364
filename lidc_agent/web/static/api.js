// Calls to the agent. The token lives in this tab alone: a cookie would be sent to every port of the machine.

export class Refused extends Error {
  constructor(status, cause) {
    super(cause);
    this.status = status;
  }
}

export async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(20_000), ...options });
  if (response.ok) return response;
  const told = await response.json().catch(() => ({ error: response.statusText }));
  throw new Refused(response.status, told.error);
}

export const get = async (path) => (await call(path)).json();

// Takes the token out of the address that `lidc dashboard` gave.
export async function signIn() {
  const token = location.hash.match(/^#sign-in=(\w+)$/)?.[1];
  if (!token) return;
  history.replaceState(null, "", "#overview");
  try {
    const response = await call("/dashboard/sign-in", { method: "POST", body: JSON.stringify({ token }) });
    sessionStorage.setItem("token", (await response.json()).token);
  } catch (error) {
    if (!sessionStorage.getItem("token")) throw error;
  }
}
